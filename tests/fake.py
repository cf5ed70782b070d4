"""A model in numpy that takes microseconds a step, for tests of all that lies above the runner.

Its cache has one head, whose keys are the token ids. Its logits are random numbers, seeded by all
that a token can see. So any slot that is lost, misplaced or taken from another row changes a reply.
"""

import contextlib
import zlib
from dataclasses import replace

import numpy as np
import tokenizers

from sh_compile.generation import Tokenizer
from sh_compile.layout import CacheSpec, OptionalIO, Recall, Store
from sh_compile.loading import LoadedModel
from sh_compile.report import Limit
from sh_compile.runtime import (
    Bounds,
    Device,
    Engine,
    Punctuation,
    SimHashTable,
    StepOutput,
    Weights,
    retriever_for,
)
from sh_compile.runtime.recall import BITS
from sh_compile.runtime.schedule import next_slot

VOCAB = 257
END = 0
CHUNK = 8
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


def logits_after(visible):
    seed = zlib.crc32(np.asarray(visible, np.int64).tobytes())
    return np.random.default_rng(seed).standard_normal(VOCAB, np.float32)


def reference_reply(prompt, count, budget, pin=0):
    """The greedy reply without recall, by the plain rule: a full cache drops its oldest chunk."""
    kept = []
    text = list(prompt)
    for index in range(len(prompt) + count - 1):
        if len(kept) == budget:
            del kept[pin : pin + CHUNK]
        kept.append(text[index])
        if index == len(text) - 1:
            text.append(int(logits_after(kept).argmax()))
    return text[len(prompt) :]


class _OldestFirst:
    notes = ()

    def counters(self, chunk):
        return 0

    def describe(self):
        return "OldestFirst()"


class FakeRunner:
    longest_step = CHUNK
    holds_slots = True
    first_tokens = 0
    is_sharded = False
    optional_io = OptionalIO()
    device = Device()

    def __init__(self, budget):
        self.budget = budget
        self.steps = []  # the number of real tokens in each row of each step

    def step(self, inputs, state):
        self.steps.append(inputs.count.tolist())
        width = inputs.tokens.shape[1]
        keys = state["g0_keys"][:, 0, :, 0]
        first_slots = [next_slot(int(seen), self.budget, CHUNK) for seen in inputs.seen]
        for row, (first, count) in enumerate(zip(first_slots, inputs.count, strict=True)):
            keys[row, first : first + count] = inputs.tokens[row, :count]
        picks = (divmod(int(pick), width) for pick in inputs.pick)
        logits = [logits_after(keys[r, : first_slots[r] + c + 1]) for r, c in picks]
        return StepOutput(np.stack(logits))

    def can_verify_drafts(self, rows, with_extras):
        return True

    def evict(self, jobs):
        for job in jobs:
            keys, positions = (array[0] for array in job.arrays)
            for array in (keys, positions):
                array[job.held : -CHUNK] = array[job.held + CHUNK :].copy()
            keys[-CHUNK:] = 0
            positions[-CHUNK:] = job.position + np.arange(CHUNK)

    def running(self):
        return contextlib.nullcontext()


def engine(budget=90, recall=False, positions=None):
    store = Store(
        1, key_width=1, value_width=0, dtype="float32", window=None, span=None, token_bytes=4
    )
    layout = CacheSpec((0,), (store,), ()).lay_out([[budget]], CHUNK, _OldestFirst(), None)
    retriever = None
    if recall:
        layout = replace(layout, recall=Recall.within(budget, CHUNK, positions))
        simhash = SimHashTable(np.zeros((VOCAB, BITS // 8), np.uint8))
        retriever = retriever_for(layout, simhash, Punctuation.of([], VOCAB), [END], positions)
    bounds = Bounds(VOCAB, positions and Limit(positions, "its table ends"))
    return Engine(FakeRunner(budget), layout, Weights.known_as("fake"), bounds, retriever=retriever)


def byte_level_core():
    """A token for each byte, after ``<end>``."""
    alphabet = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<end>"])
    return core


def model(generation_config=None, **settings):
    """What ``open_model`` returns, with the settings of ``engine``."""
    tokenizer = Tokenizer(byte_level_core(), TEMPLATE)
    config = {"eos_token_id": END} | (generation_config or {})
    return LoadedModel(engine(**settings), None, tokenizer, config)
