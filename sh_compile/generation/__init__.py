"""From prompts to replies on any engine: tokenizing, sampling and stopping. No torch."""

from .params import GENERATION_CONFIG, SamplingParams, unknown_defaults
from .prompts import Prompt, as_batch, opening_length, to_ids
from .reply import Ending, Reply, Text
from .sampler import Sampler
from .template import Message
from .tokenizer import PIECE, TOKENIZER, Tokenizer
from .writing import Stream
