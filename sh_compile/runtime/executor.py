"""Runs single steps of a model on a cache, and evicts where the schedule says so.

A *step* is one run of the model's graph on a few tokens of each row. The executor knows nothing of
prompts or recall: ``Engine`` and ``Recaller`` cut their work into steps, and hand them to it.

A KV head's *budget* is its number of slots, one for each token. A *group* is the heads of a layer
that have the same budget. A *ring* is a group that holds a whole sliding window, and never evicts.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..layout import Layout, StepInputs
from . import schedule
from .cache import Cache
from .device import Array
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .encoder_kv import EncoderKVBatch
from .runner import Job, Runner, StepOutput
from .sequence import Features, Sequence

# What a step's tokens make of a sequence.
Advance = Callable[[Sequence, np.ndarray, Features | None], Sequence]


class Executor:
    """Turns each row's next tokens into the inputs of a runner's step."""

    def __init__(self, runner: Runner, layout: Layout, unsharded: Layout) -> None:
        """All ranks of a sharded model must take the same steps, so ``unsharded`` sizes them."""
        self.runner = runner
        self.layout = layout
        self.unsharded = unsharded
        self.longest_step = min(runner.longest_step, unsharded.longest_step)

    def room(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence may take in its next step, which is at least one."""
        until_eviction = (
            schedule.room(sequence.num_cached, budget, self.layout.chunk)
            for budget in self.unsharded.budgets
        )
        return min([self.longest_step, *until_eviction])

    def must_evict(self, sequence: Sequence) -> bool:
        """Whether some head, on any rank, evicts before a sequence's next token."""
        budgets = self.unsharded.budgets
        return any(schedule.is_due(sequence.num_cached, x, self.layout.chunk) for x in budgets)

    def step(
        self,
        cache: Cache,
        tokens: list[np.ndarray],
        *,
        width: int,
        pick: np.ndarray,
        embeddings: InputEmbeddings = NO_EMBEDDINGS,
        with_hidden_states: bool = False,
        advance: Advance = Sequence.extended,
    ) -> Array:
        """Evict where that is due, add the tokens to the cache, and return some of their logits.

        Args:
            tokens: For each row, at most as many as it has ``room`` for; there may be none.
            width: The number of columns to which the rows are padded.
            pick: ``row * width + column`` of each token whose logits are wanted. The result has a
                row for each, and perhaps more after those. The next step may overwrite it.
            with_hidden_states: Let each token's last hidden state follow its logits.
        """
        logits, features = self.run(
            cache,
            tokens,
            width=width,
            pick=pick,
            embeddings=embeddings,
            with_hidden_states=with_hidden_states,
        )
        cache.sequences = tuple(map(advance, cache.sequences, tokens, features))
        return logits

    def run(
        self,
        cache: Cache,
        tokens: list[np.ndarray],
        *,
        width: int,
        pick: np.ndarray,
        embeddings: InputEmbeddings = NO_EMBEDDINGS,
        with_hidden_states: bool = False,
    ) -> tuple[Array, list[Features | None]]:
        """Take a ``step`` on the tensors alone. The caller must extend the cache's sequences."""
        active = [row for row, ids in enumerate(tokens) if len(ids)]
        jobs = [job for row in active for job in self._due_jobs(cache, row)]
        if jobs:
            self.runner.evict(jobs)

        self.widen(cache, tokens, width)
        # Each size of `pick` could need a graph of its own, so it is padded to a usual one.
        usual_picks = 2 if width > 1 else cache.batch_size
        inputs = StepInputs(
            tokens=pad_rows(tokens, width),
            seen=np.array([sequence.num_cached for sequence in cache.sequences]),
            start=np.array([sequence.position for sequence in cache.sequences]),
            count=np.array([len(ids) for ids in tokens]),
            pick=pad_rows([pick], usual_picks)[0],
        )
        if with_hidden_states or embeddings.occur_in(inputs.tokens) or needs_extras(cache):
            output = self._embeddings_step(cache, inputs, embeddings, with_hidden_states)
        else:
            output = self.runner.step(inputs, cache.state)
        return output.logits, self._features_by_row(output, inputs)

    def widen(self, cache: Cache, tokens: list[np.ndarray], width: int) -> None:
        """Let the cache's views show enough slots for a step on these tokens."""
        rows = zip(cache.sequences, tokens, strict=True)
        cache.storage.reserve(max(width, *(each.num_cached + len(ids) for each, ids in rows)))

    def write(
        self, cache: Cache, tokens: list[np.ndarray], advance: Advance = Sequence.extended
    ) -> None:
        """Add any number of tokens to each row, in as many steps as it takes, without logits."""
        while any(len(row) for row in tokens):
            now, tokens = split_rows(tokens, [self.room(sequence) for sequence in cache.sequences])
            width = self.prefill_width(now)
            self.step(cache, now, width=width, pick=np.empty(0, np.int64), advance=advance)

    def prefill_width(self, tokens: list[np.ndarray]) -> int:
        """Return the width for a prefill step. A lone token is padded, to use the same graph."""
        return max(min(2, self.longest_step), *(len(row) for row in tokens))

    def reserved_slots(self, sequence: Sequence, budget: int) -> int:
        """Return how many first slots of a head with this budget hold pinned or recalled tokens."""
        recall = self.layout.recall
        if recall is None or not sequence.recalled or not self.layout.recalls_into(budget):
            return sequence.pinned
        return sequence.num_leading + len(sequence.recalled) * recall.span

    def _features_by_row(
        self, output: StepOutput, inputs: StepInputs[np.ndarray]
    ) -> list[Features | None]:
        """Start to bring a step's features to the CPU, and give each row its real tokens' part."""
        spec = self.layout.index
        if spec is None:
            return [None] * len(inputs.tokens)
        device = self.runner.device
        download = functools.cache(device.start_download(device.array(output.features)))
        width = inputs.tokens.shape[1]

        def part(row: int, count: int) -> np.ndarray:
            return download()[row * width : row * width + count]

        counts = enumerate(inputs.count.tolist())
        return [Features(spec, functools.partial(part, row, count)) for row, count in counts]

    def _due_jobs(self, cache: Cache, row: int) -> list[Job]:
        """List the evictions that must come before a row's next token."""
        sequence = cache.sequences[row]
        due_budgets = {
            budget
            for budget in self.layout.budgets
            if schedule.is_due(sequence.num_cached, budget, self.layout.chunk)
        }
        if not due_budgets:
            return []
        return [
            Job(
                group=index,
                first=sequence.num_cached == group.slots,
                position=sequence.position,
                held=self.reserved_slots(sequence, group.slots),
                arrays=[cache.state[tensor.name][row] for tensor in group.tensors],
            )
            for index, group in enumerate(self.layout.groups)
            if group.slots in due_budgets and not group.ring
        ]

    def _embeddings_step(
        self,
        cache: Cache,
        inputs: StepInputs[np.ndarray],
        embeddings: InputEmbeddings,
        with_hidden_states: bool,
    ) -> StepOutput:
        optional_io = self.runner.optional_io
        offsets = [sequence.rope_offset for sequence in cache.sequences]
        step = embeddings.for_step(inputs, offsets, optional_io)
        encoder_kvs = tuple(each.encoder_kv for each in cache.sequences if each.encoder_kv)
        if encoder_kvs != cache.encoder_batch.rows:
            cache.encoder_batch = EncoderKVBatch.of(encoder_kvs, cache.device)
        optional_inputs = step.optional_inputs._replace(source=cache.encoder_batch.arrays)

        output = self.runner.embeddings_step(step.inputs, cache.state, optional_inputs)
        cache.sequences = tuple(
            replace(sequence, rope_offset=offset)
            for sequence, offset in zip(cache.sequences, step.rope_offsets, strict=True)
        )
        if with_hidden_states:
            return output
        vocab_size = output.logits.shape[1] - optional_io.hidden
        return output._replace(logits=output.logits[:, :vocab_size])


def needs_extras(cache: Cache) -> bool:
    """Whether some row has a rotary offset or an encoder's keys, which a step on ids lacks."""
    return any(sequence.rope_offset or sequence.encoder_kv for sequence in cache.sequences)


def split_rows(
    rows: list[np.ndarray], lengths: list[int]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Cut each row after so many entries, and return all beginnings and all remainders."""
    beginnings = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    remainders = [row[length:] for row, length in zip(rows, lengths, strict=True)]
    return beginnings, remainders


def pad_rows(rows: list[np.ndarray], min_width: int, filler: int = 0) -> np.ndarray:
    """Stack rows of different lengths as an int64 matrix, with ``filler`` on the right."""
    width = max(min_width, *(len(row) for row in rows))
    result = np.full((len(rows), width), filler, np.int64)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result
