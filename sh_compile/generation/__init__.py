"""From prompts to replies on any engine: tokenizing, scheduling, sampling and stopping.

``scheduler.py`` has the one loop that a Session, the command line and the server all run. Nothing
here imports torch.
"""

from .batch import Batch, FixedBatch
from .chat_options import CHAT_OPTIONS, ChatOptions
from .detokenizer import Detokenizer
from .logits_processors import LogitsProcessor
from .messages import Message
from .output import ConstraintError, OutputFormat, ToolCall
from .params import GENERATION_CONFIG, SamplingParams, unknown_defaults
from .pool import SPARE_ROWS, CachePool
from .prompts import Prompt, as_batch, fitting_pin, is_chat, system_prefix_length, to_ids
from .reply import ExtraProcessor, Reply, ReplyFactory
from .request import CacheUse, Event, Failure, PromptLogprobs, Request, TokenOutput
from .sampler import Sampler
from .scheduler import PREFILL_CHUNK, Scheduler
from .scoring import PromptScorer
from .stopping import FinishReason
from .stream import Stream, Text
from .tokenizer import TOKENIZER, Tokenizer
