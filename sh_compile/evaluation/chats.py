"""Compares transformed models' greedy replies to a user's own chats with the full cache's.

The *full cache* is the original model, in transformers' own ``generate``. A transformed model
replies through the request loop that a ``Session`` and the server run, with the chat's system
messages *pinned*, so that they are never evicted. A *span* is a run of evicted text that *recall*
has brought back into the cache. A *candidate* is a transformed model that is compared.

The fields of the dataclasses here are keys in the JSON that ``sh-compile eval`` writes.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from ..generation import (
    FixedBatch,
    Request,
    SamplingParams,
    Scheduler,
    Stream,
    fitting_pin,
    system_prefix_length,
)
from ..integrations.tokenizing import TransformersTokenizer
from ..loading import LoadedModel, TokenizerNeed
from ..runtime import shared_length
from .chat_file import Chat
from .quality import Candidate

# The settings of a model's generation config that both sides apply, under transformers' names.
GREEDY_SETTINGS = (
    "eos_token_id",
    "stop_strings",
    "min_new_tokens",
    "repetition_penalty",
    "suppress_tokens",
)


@dataclass(frozen=True)
class RecalledText:
    """Evicted text that came back."""

    start: int  # in the tokens of the prompt and the reply
    stop: int
    text: str


@dataclass(frozen=True)
class BudgetedReply:
    """One transformed model's reply to a chat."""

    system: str  # the model's settings, as in `Candidate.name`
    reply: str | None  # None if the chat is past the position limit, and the model has no recall
    same: bool | None  # whether it has the full cache's tokens; None if either has no reply
    shared_tokens: int | None  # how many first tokens the two replies have in common
    evicted: int  # tokens of the prompt and the reply that the cache had no slots for
    recalled: list[RecalledText]


@dataclass(frozen=True)
class ChatResult:
    """All replies to one chat."""

    chat: int  # its number in the file, from 1
    line: int
    prompt_tokens: int
    last_message: str
    full_reply: str | None  # None if the chat is too long for the full cache
    replies: list[BudgetedReply]  # one for each transformed model


class EncodedChat(NamedTuple):
    """A chat as the token ids that every model is given."""

    chat: Chat
    ids: np.ndarray
    system_length: int  # so many first ids hold the system messages and the tools' definitions


class ChatComparison:
    """Asks an original model, and the ``candidates`` that were made from it, the same chats."""

    def __init__(
        self,
        original: PreTrainedModel,
        candidates: Sequence[Candidate],
        tokenizer: TransformersTokenizer,
        max_new_tokens: int,
    ) -> None:
        TokenizerNeed.CHAT.check(tokenizer)
        self.original = original
        self.tokenizer = tokenizer
        self.models: list[tuple[str, LoadedModel]] = []
        for candidate in candidates:
            lm = candidate.lm
            config = lm.generation_config.to_diff_dict()
            self.models.append(
                (candidate.name, LoadedModel(lm.engine, lm.report, tokenizer, config))
            )
        _, first = self.models[0]
        self.bounds = first.engine.bounds
        defaults = first.default_params()
        greedy = {name: getattr(defaults, name) for name in GREEDY_SETTINGS}
        self.params = SamplingParams(max_new_tokens=max_new_tokens, **greedy)
        first.reply_factory.check(self.params)

    def encode(self, chat: Chat) -> EncodedChat:
        """Tokenize a chat. Raise ``ValueError`` if the model's template refuses it."""
        ids = np.array(self.tokenizer.encode_chat(chat.messages, options=chat.options), np.int64)
        if not len(ids):
            raise ValueError("the chat template makes no tokens of it")
        self.bounds.check_ids(ids)
        system_length = system_prefix_length(chat.messages, ids, self.tokenizer, chat.options)
        return EncodedChat(chat, ids, system_length)

    def compare(self, encoded: EncodedChat) -> ChatResult:
        """Return each model's reply to a chat."""
        full = None
        params = self._within(self.bounds.longest, encoded)
        if params is not None:
            full = self._full_reply(encoded.ids, params)
        return ChatResult(
            chat=encoded.chat.number,
            line=encoded.chat.line,
            prompt_tokens=len(encoded.ids),
            last_message=encoded.chat.messages[-1].get("content", ""),
            full_reply=None if full is None else self._text(full),
            replies=[
                self._budgeted_reply(name, model, encoded, params, full)
                for name, model in self.models
            ],
        )

    def _within(self, positions: int | None, encoded: EncodedChat) -> SamplingParams | None:
        """Return the settings for a reply that ends within so many positions, if one can."""
        if positions is None:
            return self.params
        room = positions - len(encoded.ids)
        if room < 1:
            return None
        return self.params.updated({"max_new_tokens": min(room, self.params.max_new_tokens)})

    @torch.no_grad()
    def _full_reply(self, ids: np.ndarray, params: SamplingParams) -> list[int]:
        # `generate` fills unset fields from the model's own config, so a shallow copy of the model
        # gets a config with just the settings that the other side has too.
        model = copy.copy(self.original)
        model.generation_config = GenerationConfig(
            max_new_tokens=params.max_new_tokens,
            eos_token_id=list(params.eos_token_id) or None,
            pad_token_id=0,  # a single row is never padded
            stop_strings=list(params.stop_strings) or None,
            min_new_tokens=min(params.min_new_tokens, params.max_new_tokens) or None,
            repetition_penalty=float(params.repetition_penalty),
            suppress_tokens=list(params.suppress_tokens) or None,
        )
        prompt = torch.from_numpy(ids)[None].to(model.device)
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), tokenizer=self.tokenizer.wrapped
        )
        return output[0, len(ids) :].tolist()

    def _budgeted_reply(
        self,
        name: str,
        model: LoadedModel,
        encoded: EncodedChat,
        params: SamplingParams | None,
        full: list[int] | None,
    ) -> BudgetedReply:
        """``params`` and ``full`` are the full cache's settings and reply, if it has one."""
        engine = model.engine
        if params is None:  # recall lifts the position limit, and nothing else does
            limit = self.bounds.limit if engine.recaller is None else None
            params = self._within(limit.tokens if limit else None, encoded)
        if params is None:
            return BudgetedReply(name, None, same=None, shared_tokens=None, evicted=0, recalled=[])

        params = params.updated({"speculate": False})  # whose rounding would count as a difference
        scheduler = Scheduler(engine, FixedBatch(engine, engine.new_cache(1)), model.reply_factory)
        pin = fitting_pin(encoded.system_length, engine)
        scheduler.add(Request(id=0, prompt=encoded.ids, choices={0: params}, pin=pin, is_chat=True))
        stream = Stream(scheduler, is_batch=False, has_text=True)
        for _ in stream:
            pass
        reply = stream.result

        all_ids = [*encoded.ids.tolist(), *reply.ids]
        return BudgetedReply(
            system=name,
            reply=self._text(reply.ids),
            same=None if full is None else reply.ids == full,
            shared_tokens=None if full is None else shared_length(reply.ids, full),
            evicted=reply.evicted,
            recalled=[
                RecalledText(start, stop, self.tokenizer.decode(all_ids[start:stop], special=True))
                for start, stop in reply.recalled
            ],
        )

    def _text(self, ids: list[int]) -> str:
        """Return a reply's text, with any control tokens in it but the one that has ended it."""
        if ids[-1] in self.params.eos_token_id:
            ids = ids[:-1]
        return self.tokenizer.decode(ids, special=True)
