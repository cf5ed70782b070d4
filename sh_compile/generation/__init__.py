"""From prompts to replies on any engine: tokenizing, sampling and stopping. No torch."""

from .prompts import Prompt, as_batch, opening_length, to_ids
from .reply import Ending, Reply, Text
from .sampler import Sampler
from .settings import GENERATION_CONFIG, Settings, unknown_defaults
from .template import Message
from .tokenizer import PIECE, TOKENIZER, Tokenizer
from .writing import Stream
