"""Drives a back end: the schedule, caches and their rows, the step loop and recall. No torch."""

from .backend import Array, BindingMemo, Device, Job, State
from .cache import Cache, Weights
from .engine import Bounds, Engine
from .recall import Lexicon, RecallEngine
from .row import Pin, check_pin, hash_tokens, shared_length
from .sources import Source, Stacked
from .stored import open_engine, store_engine
from .vectors import NO_VECTORS, Vectors
