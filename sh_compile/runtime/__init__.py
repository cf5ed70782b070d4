"""Drives a back end: the schedule, caches and their rows, the step loop and recall. No torch."""

from .backend import Array, Device, Job, State
from .cache import Cache, Weights
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .encoder_kv import EncoderKV, Stacked
from .engine import Bounds, Engine
from .recall import RecallEngine, SimHashTable
from .row import Pin, check_pin, hash_tokens, shared_length
from .stored import open_engine, store_engine
