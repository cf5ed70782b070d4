"""Runs a compiled model on any back end: caches, the engine, eviction's schedule and recall.

Nothing here imports torch. Start at ``engine.py``.
"""

from .bounds import Bounds
from .cache import Cache
from .device import Array, Device
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .encoder_kv import EncoderKV, EncoderKVBatch
from .engine import Engine
from .pins import Pin, pin_per_row
from .recall import LexicalRetriever, SimHashTable
from .runner import Job, Runner, State
from .sequence import Sequence
from .stored import open_engine, store_engine
from .tokens import has_id, hash_tokens, shared_length
from .weights import Weights
