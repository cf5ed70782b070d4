"""Prefills a document once, and answers many prompts that begin with it from copies of its cache.

The original model and a transformed one get the same interface, so that a task scores both alike.
"""

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..integrations.generate import CACHE
from ..integrations.model import BudgetedModel
from ..runtime.recall import QUESTION
from .prompts import Ids

ShouldStop = Callable[[int, Ids], bool]  # (a prompt's index, its reply so far) -> whether it ends
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]  # as in transformers: (ids, logits) -> logits

PADDING = -1  # marks left padding in a batch of ids, until a mask is made from it


def never_stop(index: int, reply: Ids) -> bool:
    """A ``ShouldStop`` that ends no reply."""
    return False


class PrefilledModel:
    """A transformers model with a document in its KV cache.

    Each method takes *suffixes*: a prompt is the document, followed by one of them.
    """

    batch_size = 1

    def __init__(self, model: PreTrainedModel, document: Ids) -> None:
        self.model = model
        self.document = document
        # Recall, which brings evicted text back, searches by a prompt's last QUESTION tokens. So
        # many are held back, or a short suffix would tell it just where the question begins.
        self.num_prefilled = max(len(document) - QUESTION, 1)
        tokens = self._left_padded([document[: self.num_prefilled]])
        self.cache = model(tokens, logits_to_keep=1, use_cache=True)[CACHE]

    def generate_until(
        self, suffixes: Sequence[Ids], max_new_tokens: int, should_stop: ShouldStop
    ) -> list[Ids]:
        """Return each prompt's greedy reply, which ends at EOS or once ``should_stop`` says so."""
        eos_ids = np.ravel(self.model.generation_config.eos_token_id).tolist()

        def is_finished(first: int, row: int, reply: Ids) -> bool:
            return reply[-1] in eos_ids or should_stop(first + row, reply)

        replies = []
        for first in range(0, len(suffixes), self.batch_size):
            batch = suffixes[first : first + self.batch_size]
            replies += self._generate(batch, max_new_tokens, functools.partial(is_finished, first))
        return replies

    def forced_logits(self, suffix: Ids, target: Ids) -> Tensor:
        """Return the teacher-forced logits [len(target), vocabulary] that predict ``target``."""
        tokens = self._left_padded([(self.document + suffix + target)[self.num_prefilled : -1]])
        cache = copy.deepcopy(self.cache)
        return self.model(tokens, logits_to_keep=len(target), **{CACHE: cache}).logits[0]

    def forced_argmax(self, suffixes: Sequence[Ids], targets: Sequence[Ids]) -> list[Ids]:
        """Return the likeliest token at each position of teacher-forced targets of one length."""
        return [
            self.forced_logits(suffix, target).argmax(1).tolist()
            for suffix, target in zip(suffixes, targets, strict=True)
        ]

    def _generate(
        self,
        suffixes: Sequence[Ids],
        max_new_tokens: int,
        should_stop: ShouldStop,
        logits_processor: list[LogitsProcessor] | None = None,
    ) -> list[Ids]:
        """Generate greedily for one batch, and cut each reply where ``should_stop`` first held."""
        tokens = self._left_padded([self.document + suffix for suffix in suffixes])
        prompt_length = tokens.shape[1]
        reply_lengths = dict[int, int]()  # of the rows that have stopped

        def stopping_criterion(ids: Tensor, *_: object, **__: object) -> Tensor:
            for row, reply in enumerate(ids[:, prompt_length:].tolist()):
                if should_stop(row, reply):
                    reply_lengths.setdefault(row, len(reply))
            stopped = [row in reply_lengths for row in range(len(ids))]
            return torch.tensor(stopped, device=ids.device)

        output = self.model.generate(
            tokens.clamp_min(0),
            attention_mask=(tokens != PADDING).long(),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=None,
            stopping_criteria=[stopping_criterion],
            logits_processor=logits_processor,
            **{CACHE: copy.deepcopy(self.cache)},
        )
        replies = output[:, prompt_length:].tolist()
        return [reply[: reply_lengths.get(row)] for row, reply in enumerate(replies)]

    def _left_padded(self, rows: Sequence[Ids]) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        batch = pad_sequence(tensors, batch_first=True, padding_value=PADDING, padding_side="left")
        return batch.to(self.model.device)


class PrefilledBudgetedModel(PrefilledModel):
    """A transformed model with a document in its cache.

    Only ``generate`` recalls evicted text, so teacher forcing goes through ``generate`` too.
    """

    batch_size = 10

    def forced_logits(self, suffix: Ids, target: Ids) -> Tensor:
        return self._teacher_force([suffix], [target], torch.clone)[0]

    def forced_argmax(self, suffixes: Sequence[Ids], targets: Sequence[Ids]) -> list[Ids]:
        argmax = functools.partial(torch.argmax, dim=1)
        predictions = []
        for first in range(0, len(suffixes), self.batch_size):
            batch = slice(first, first + self.batch_size)
            predictions += self._teacher_force(suffixes[batch], targets[batch], argmax).tolist()
        return predictions

    def _teacher_force(
        self, suffixes: Sequence[Ids], targets: Sequence[Ids], reduce: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Make ``generate`` emit the targets, and return ``reduce`` of each step's true logits.

        ``reduce`` takes [batch, vocabulary]. Its results are stacked as [batch, steps, ...].
        """
        forced = self._left_padded(targets)
        reduced = list[Tensor]()

        def force_next_token(ids: Tensor, logits: Tensor) -> Tensor:
            step = len(reduced)
            reduced.append(reduce(logits))
            return torch.zeros_like(logits).scatter(1, forced[:, step, None], 1)

        self._generate(suffixes, forced.shape[1], never_stop, logits_processor=[force_next_token])
        return torch.stack(reduced, 1)


Prefill = Callable[[Ids], PrefilledModel]  # prefills a document in one particular model


def prefill_with(model: PreTrainedModel) -> Prefill:
    """Return a function that prefills a document in ``model``, be it original or transformed."""
    prefilled = PrefilledBudgetedModel if isinstance(model, BudgetedModel) else PrefilledModel
    return functools.partial(prefilled, model)
