"""Read a document once and ask it many questions, with the original model or a rewritten one."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..integrations.generate import CACHE
from ..integrations.model import BudgetedModel
from ..runtime.recall import QUESTION

Ids = list[int]
Done = Callable[[int, Ids], bool]  # whether the reply to the prompt of this number may stop

MARK = "\x00"


class Wording:
    """Puts a document and a question into the chat template, or plainly if there is none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        self.encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        self.head = opening_ids(tokenizer)
        self.tail = "\nAnswer:\n"
        if self.is_chat:
            message = [{"role": "user", "content": MARK}]
            text = tokenizer.apply_chat_template(
                message, tokenize=False, add_generation_prompt=True
            )
            head, self.tail = text.split(MARK)
            self.head = self.encode(head)

    def asking(self, question: str) -> Ids:
        return self.encode(f"\n\n{'' if self.is_chat else 'Question: '}{question}{self.tail}")


def opening_ids(tokenizer: Any) -> Ids:
    """What the tokenizer puts before every text."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


class Reader:
    """A model with a document in its cache. Each prompt is the document and then an ending."""

    rows = 1  # prompts at a time

    def __init__(self, model: Any, document: Ids) -> None:
        # The end is held back, so that recall cannot tell where the question begins.
        self.model = model
        self.document = document
        self.read = max(len(document) - QUESTION, 1)
        read = self._batch([document[: self.read]])
        self.cache = model(read, logits_to_keep=1, use_cache=True)[CACHE]

    def replies(self, endings: Sequence[Ids], most: int, done: Done) -> list[Ids]:
        """Greedy ones."""
        ends = np.ravel(self.model.generation_config.eos_token_id).tolist()

        def batch(first: int) -> list[Ids]:
            some = endings[first : first + self.rows]
            return self._generate(
                some, most, lambda row, ids: ids[-1] in ends or done(first + row, ids)
            )

        return [reply for first in range(0, len(endings), self.rows) for reply in batch(first)]

    def logits(self, ending: Ids, reply: Ids) -> Tensor:
        """[tokens, vocabulary], from which each token of a given reply would be chosen."""
        rest = self._batch([(self.document + ending + reply)[self.read : -1]])
        cache = copy.deepcopy(self.cache)
        return self.model(rest, logits_to_keep=len(reply), **{CACHE: cache}).logits[0]

    def guesses(self, endings: Sequence[Ids], replies: Sequence[Ids]) -> list[Ids]:
        """The likeliest token at each place of some given replies, which have one length."""
        return [
            self.logits(*pair).argmax(1).tolist() for pair in zip(endings, replies, strict=True)
        ]

    def _generate(self, endings: Sequence[Ids], most: int, done: Done, **options: Any) -> list[Ids]:
        tokens = self._batch([self.document + ending for ending in endings])
        width = tokens.shape[1]
        lengths = dict[int, int]()

        def stops(so_far: Tensor, *_: object, **__: object) -> Tensor:
            for row, ids in enumerate(so_far[:, width:].tolist()):
                if done(row, ids):
                    lengths.setdefault(row, len(ids))
            return torch.tensor(
                [row in lengths for row in range(len(so_far))], device=so_far.device
            )

        output = self.model.generate(
            tokens.clamp_min(0),
            attention_mask=(tokens >= 0).long(),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=None,
            stopping_criteria=[stops],
            **{CACHE: copy.deepcopy(self.cache)},
            **options,
        )
        return [ids[: lengths.get(row)] for row, ids in enumerate(output[:, width:].tolist())]

    def _batch(self, rows: Sequence[Ids]) -> Tensor:
        padded = pad_sequence(list(map(torch.tensor, rows)), True, -1, padding_side="left")
        return padded.to(self.model.device)


class BudgetedReader(Reader):
    """Does all through ``generate``, which is where recall happens."""

    rows = 10

    def logits(self, ending: Ids, reply: Ids) -> Tensor:
        return self._forced([ending], [reply], torch.clone)[0]

    def guesses(self, endings: Sequence[Ids], replies: Sequence[Ids]) -> list[Ids]:
        parts = (slice(first, first + self.rows) for first in range(0, len(endings), self.rows))
        best = functools.partial(torch.argmax, dim=1)
        return torch.cat([self._forced(endings[p], replies[p], best) for p in parts]).tolist()

    def _forced(
        self, endings: Sequence[Ids], replies: Sequence[Ids], keep: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """[rows, tokens, ...]: what ``keep`` makes of the logits, as the replies are written."""
        given = self._batch(replies)
        kept = list[Tensor]()

        def force(so_far: Tensor, logits: Tensor) -> Tensor:
            kept.append(keep(logits))
            return torch.zeros_like(logits).scatter(1, given[:, len(kept) - 1, None], 1)

        self._generate(endings, given.shape[1], lambda *_: False, logits_processor=[force])
        return torch.stack(kept, 1)


def reader_of(model: Any) -> Callable[[Ids], Reader]:
    return functools.partial(BudgetedReader if isinstance(model, BudgetedModel) else Reader, model)
