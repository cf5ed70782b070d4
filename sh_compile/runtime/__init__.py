"""Drives a back end: the schedule, caches and their rows, the step loop and recall. No torch."""

from .backend import Array, BindingMemo, Device, Job, State
from .cache import Cache, Weights
from .engine import Bounds, Engine
from .recall import Lexicon, RecallEngine
from .row import hash_tokens, shared_length
