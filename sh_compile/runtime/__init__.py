"""Runs a compiled model on any back end: caches, the engine, eviction's schedule and recall.

Nothing here imports torch. Start at ``engine.py``. The terms that recur:

    slot      the place of one token's key and value in a KV head
    budget    a head's number of slots; a full head evicts a *chunk* of them at a time
    group     the heads of a layer that have the same budget, and share their tensors
    ring      a group whose sliding window fits its budget, so that it never evicts
    step      one run of the model's graph on a few tokens of each row of a batch
    pin       the number of a sequence's first tokens that are never evicted
    recall    searching the evicted text, and prefilling short *spans* of it again
    restart   prefilling a sequence's first and newest tokens from position 0, at the position limit
    draft     a guess at a reply's next tokens, from the text so far, which one step verifies
"""

from .bounds import Bounds
from .cache import Cache
from .device import Array, Device
from .drafts import LONGEST_DRAFT, DecodeStep, DraftUse, Speculation, Speculator
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .encoder_kv import EncoderKV, EncoderKVBatch
from .engine import Engine
from .pins import Pin, pin_per_row
from .recall import Punctuation, Retriever, SimHashTable, retriever_for
from .runner import Job, Runner, State, StepOutput
from .sequence import Sequence, join_ranges
from .stored import open_engine, store_engine
from .tokens import has_id, hash_tokens, shared_length
from .weights import Weights
