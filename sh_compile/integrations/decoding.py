"""Gives transformers' decoding loop its logits, one step after the other, from an engine.

An *engine* runs the compiled model on a cache of fixed size.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from ..runtime import Cache, DecodeStep, Engine, Speculation, Speculator


class Decoding:
    """The state of one call of ``generate``, once its prompts have been prefilled.

    transformers passes the whole history at each step. Only its last column is looked at.
    """

    def __init__(self, engine: Engine, cache: Cache, prompt_logits: Tensor) -> None:
        self.engine = engine
        self.cache = cache
        self._prompt_logits: Tensor | None = prompt_logits
        self._is_finished: Tensor | None = None
        # Gives [2, batch] on the CPU: each row's newest token, and whether the row has finished.
        self._newest: Callable[[], np.ndarray] | None = None
        self._speculator = Speculator(engine, waits_for_all_rows=True)
        self._speculation: Speculation | None = None
        self._step: DecodeStep | None = None  # the latest, while it may have further logits

    def watch(self, criteria: Iterable[Any]) -> StoppingCriteriaList:
        """Wrap the stopping criteria of greedy search or sampling, to learn what they decide."""
        return _WatchedCriteria(criteria, self._on_stop_check)

    @contextmanager
    def drafting(self, speculation: Speculation | None) -> Iterator[None]:
        """Let the only row draft within the block. Its cache is whole again after that."""
        self._speculation = speculation
        try:
            yield
        finally:
            self._close_step()
        if speculation is not None:
            self._speculator.catch_up(self.cache, {0: speculation})

    def next_logits(self, input_ids: Tensor) -> Tensor:
        """Return the logits [batch, vocabulary] that follow the history ``input_ids``."""
        if self._prompt_logits is not None:  # the first call, which the prefill has answered
            logits = self._prompt_logits
            self._prompt_logits = None
            return logits
        if self._newest is None:  # beam search, whose rows never finish
            tokens = input_ids[:, -1].cpu().numpy()
            is_finished = np.zeros_like(tokens)
        else:
            tokens, is_finished = self._newest()
        self.engine.bounds.check_ids(tokens[is_finished == 0])
        if self._speculation is not None and not is_finished[0]:
            return self._drafted_logits(int(tokens[0]))
        pairs = zip(tokens.tolist(), is_finished.tolist(), strict=True)
        return self.engine.decode(self.cache, [None if done else token for token, done in pairs])

    def _drafted_logits(self, token: int) -> Tensor:
        """Return the logits that follow a token. The last step has them if it drafted the token."""
        if self._step is None or not self._step.accept(0, token):
            self._close_step()
            self._step = self._speculator.decode(self.cache, [token], [self._speculation])
        return self._step.logits([0])

    def _close_step(self) -> None:
        step = self._step
        self._step = None
        if step is not None:
            step.close()

    def _on_stop_check(self, input_ids: Tensor, has_stopped: Tensor) -> None:
        """Start to copy the new tokens to the CPU.

        transformers is about to wait for the device, to see whether all rows have stopped. The copy
        is then done too, so a token costs only that one wait.
        """
        if self._is_finished is not None:
            has_stopped = has_stopped | self._is_finished
        self._is_finished = has_stopped
        newest = torch.stack([input_ids[:, -1].long(), has_stopped.long()])
        self._newest = self.engine.device.start_download(newest)


class _WatchedCriteria(StoppingCriteriaList):
    """Reports the rows to which transformers will append only padding from now on."""

    def __init__(self, criteria: Iterable[Any], report: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(criteria)
        self._report = report
        # Without an end-of-sequence token, a row that has stopped goes on with real tokens.
        self._pads_stopped_rows = any(hasattr(criterion, "eos_token_id") for criterion in self)

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        has_stopped = super().__call__(input_ids, *args, **kwargs)
        self._report(input_ids, has_stopped & self._pads_stopped_rows)
        return has_stopped
