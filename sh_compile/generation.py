"""The loop that feeds tokens to a back end: the same for prefill and decode, torch and ONNX."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .cache.eviction import Eviction, Job
from .cache.layout import Layout
from .cache.state import Cache, State, hash_tokens
from .cache.storage import mismatch
from .cache.weights import Watch, Weights
from .files import PathLike
from .ranks import Ranks
from .report import Limit


class Runner(Protocol):
    """A back end. Both methods update the state in place."""

    device: torch.device
    longest_step: int

    def step(
        self, tokens: Tensor, seen: Tensor, count: Tensor, pick: Tensor, state: State
    ) -> Tensor:
        """Run the step graph; see ``passes/steps.py``. All but the state is on the CPU.

        The next step may overwrite the logits.
        """

    def evict(self, jobs: Sequence[Job]) -> None:
        """Free slots. The jobs are independent of each other."""

    def running(self) -> AbstractContextManager[object]:
        """Entered around a call's steps, and the host's work between them."""


def check_tokens(tokens: object, mask: object, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Token ids [B, T] and a mask [B, T or more], checked, as int64 and bool on the CPU."""
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        found = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise ValueError(f"input_ids must be a tensor of shape [batch, tokens], not {found}")
    if not tokens.numel():
        raise ValueError("the prompt is empty: input_ids needs at least one token")
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ValueError(f"input_ids must hold integers, not {tokens.dtype}")
    tokens = tokens.cpu().long()
    if mask is None:
        mask = torch.ones_like(tokens, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != len(tokens):
        raise ValueError(f"attention_mask must be a tensor of shape {list(tokens.shape)}")
    if mask.shape[1] < tokens.shape[1]:
        raise ValueError(f"attention_mask is shorter than input_ids, {list(tokens.shape)}")
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only zeros and ones")
    mask = mask.cpu().bool()
    real = tokens.numpy()[mask.numpy()[:, -tokens.shape[1] :]]
    if len(outside := real[(real < 0) | (real >= vocab_size)]):
        raise ValueError(
            f"token id {int(outside[0])} is outside the vocabulary (0 to {vocab_size - 1})"
        )
    return tokens, mask


@dataclass
class Engine:
    runner: Runner
    layout: Layout
    weights: Weights
    vocab_size: int
    limit: Limit | None = None
    context_length: int | None = None  # past it we warn, once
    on_step: Callable[[Cache], None] | None = None
    copied: Watch = field(
        default_factory=Watch
    )  # the model's tensors that the graph does not share
    ranks: Ranks | None = None
    schedule: Layout | None = None  # of all ranks' heads, because they must take the same steps

    @property
    def budgets(self) -> list[int]:
        return (self.schedule or self.layout).budgets

    @property
    def longest_step(self) -> int:
        return min(self.runner.longest_step, (self.schedule or self.layout).longest_step)

    def new_cache(self, rows: int) -> Cache:
        return Cache(self.layout, self.weights, rows, self.runner.device)

    def load_cache(self, path: PathLike) -> Cache:
        return Cache._load(path, self.layout, self.weights, self.runner.device)

    def check_cache(self, cache: object, rows: int | None = None) -> Cache:
        if not isinstance(cache, Cache):
            raise ValueError(
                f"cache must come from lm.new_cache(), not be a {type(cache).__name__}"
            )
        cache._check_whole()
        if cache._layout is not self.layout:
            same = cache._weights.fingerprint() == self.weights.fingerprint()
            if reason := mismatch(cache._layout, self.layout, same):
                raise ValueError(f"this cache was made with {reason}")
            if cache._device != self.runner.device:
                raise ValueError(f"this cache is on {cache._device}, not {self.runner.device}")
        if rows not in (None, cache.batch_size):
            raise ValueError(f"the cache has {cache.batch_size} rows, but input_ids has {rows}")
        return cache

    def check_length(self, tokens: int) -> None:
        if self.limit is not None and tokens > self.limit.tokens:
            raise ValueError(
                f"the sequence would reach {tokens} tokens, but this model's position limit is "
                f"{self.limit.tokens}: {self.limit.reason}"
            )

    def feed(self, cache: Cache, tokens: Tensor, mask: Tensor, keep: int) -> Tensor:
        """Add checked tokens to a cache, and return their logits, with zeros for padding.

        With ``keep``, only those of each row's last so many real tokens.
        """
        if self.copied.changes():
            raise ValueError(
                "the model has changed in a weight or buffer that transform had to copy: "
                "transform it again"
            )
        lengths = mask.sum(1).tolist()
        longest = max(seen + length for seen, length in zip(cache._seen, lengths, strict=True))
        self.check_length(longest)
        self._warn_past_context(longest)

        autocast = torch.autocast(self.runner.device.type, enabled=False)
        with (
            cache._updating(),
            torch.inference_mode(False),
            torch.no_grad(),
            autocast,
            self.runner.running(),
        ):
            if tokens.shape[1] == 1 and all(lengths):
                logits = self._decode(cache, tokens)
            else:
                logits = self._in_steps(cache, tokens, mask, lengths, keep)
            for row, (ids, real) in enumerate(zip(tokens.numpy(), mask.numpy(), strict=True)):
                cache._hashes[row] = hash_tokens(ids[real], cache._hashes[row])
        return logits

    def _decode(self, cache: Cache, tokens: Tensor) -> Tensor:
        """What ``_in_steps`` does for one real token a row, with less work for the host."""
        rows = len(tokens)
        self._evict(cache, range(rows))
        tokens = tokens.clone(memory_format=torch.contiguous_format)
        return self._step(cache, tokens, [1] * rows, torch.arange(rows))[:, None].clone()

    def _in_steps(
        self, cache: Cache, tokens: Tensor, mask: Tensor, lengths: list[int], keep: int
    ) -> Tensor:
        rows, columns = tokens.shape
        # Move each row's real tokens to its front. `target` is where each one's logits go, or -1.
        order = (~mask).argsort(dim=1, stable=True)
        tokens = tokens.masked_fill(~mask, 0).gather(1, order)
        width = min(keep, columns) or columns
        target = torch.arange(columns) - torch.tensor(lengths)[:, None] + width if keep else order
        logits: Tensor | None = None
        done = [0] * rows
        while logits is None or done != lengths:
            waiting = [length - n for length, n in zip(lengths, done, strict=True)]
            self._evict(cache, [row for row in range(rows) if waiting[row]])
            count = list(map(min, waiting, map(self._room, cache._seen)))
            # A lone last token of a prompt is padded, so that it needs no graph of its own.
            offsets = torch.arange(max(*count, min(2, columns, self.longest_step)))
            at = (torch.tensor(done)[:, None] + offsets).clamp_max(columns - 1)
            wanted = (offsets < torch.tensor(count)[:, None]) & (target.gather(1, at) >= 0)
            pick = wanted.flatten().nonzero().flatten()
            picked = self._step(cache, tokens.gather(1, at), count, pick)
            if logits is None:
                logits = picked.new_zeros(rows, width, picked.shape[1])
            places = pick // len(offsets), target.gather(1, at).flatten()[pick]
            logits[places] = picked[: len(pick)]
            done = [d + c for d, c in zip(done, count, strict=True)]
        return logits

    def _evict(self, cache: Cache, rows: Iterable[int]) -> None:
        """Free slots in those of the rows, all about to be written, that are due."""
        layout, jobs = self.layout, []
        for row in rows:
            seen = cache._seen[row]
            due = {budget for budget in layout.budgets if layout.is_due(budget, seen)}
            for group in layout.groups if due else ():
                if group.slots in due and not group.ring:
                    tensors = [cache._tensors[t.name][row] for t in group.tensors]
                    jobs.append(Job(Eviction.of(layout, group, seen == group.slots), seen, tensors))
        if jobs:
            self.runner.evict(jobs)

    def _room(self, seen: int) -> int:
        """How many tokens a row's next step may take."""
        return min([self.longest_step, *(self.layout.room(b, seen) for b in self.budgets)])

    def _step(self, cache: Cache, tokens: Tensor, count: list[int], pick: Tensor) -> Tensor:
        after = [seen + n for seen, n in zip(cache._seen, count, strict=True)]
        cache._reserve(max(*after, tokens.shape[1]))
        if len(pick) < (least := 2 if tokens.shape[1] > 1 else len(count)):
            pick = torch.cat([pick, pick.new_zeros(least - len(pick))])  # again, for fewer graphs
        seen = torch.tensor(cache._seen)
        logits = self.runner.step(tokens, seen, torch.tensor(count), pick, cache._tensors)
        cache._seen = after
        if self.on_step is not None:
            self.on_step(cache)
        return logits

    def _warn_past_context(self, tokens: int) -> None:
        if self.context_length is not None and tokens > self.context_length:
            trained, self.context_length = self.context_length, None
            warnings.warn(
                f"the sequence is longer than the {trained} positions that the model was trained "
                "for; quality may fall",
                stacklevel=2,
            )
