"""Turns an HTTP request into requests for the scheduler. All refusals happen here.

A *pin* is the number of a prompt's first tokens that are never evicted. With *recall*, evicted text
can come back, and a text may be longer than the model's context.
"""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..generation import (
    CachePool,
    Message,
    Prompt,
    Request,
    SamplingParams,
    Tokenizer,
    system_prefix_length,
    to_ids,
)
from ..loading import LoadedModel
from ..runtime import Engine, shared_length
from .protocol import MAX_CHOICES, ChatRequest, CompletionRequest

OPENAI_DEFAULTS = {"do_sample": True, "top_k": 0}  # where transformers has others
# The fields of a request that mean the same in SamplingParams.
SAMPLING_FIELDS = {
    "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logit_bias",
}  # fmt: skip


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes prompts, and settles each reply's sampling settings. It runs in HTTP's threads."""

    model: LoadedModel
    pool: CachePool  # whose finished conversations a chat may go on from
    max_new_tokens: int  # of any reply
    pins_system_messages: bool

    @property
    def engine(self) -> Engine:
        return self.model.engine

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.model.tokenizer is not None
        return self.model.tokenizer

    def process(
        self, request_id: int, body: ChatRequest | CompletionRequest, cache_salt: str = ""
    ) -> list[Request]:
        """Return a request for each of the body's prompts, or raise a ``ValueError``."""
        # Tokenizing may take seconds, so all that can be checked without it comes first.
        params = self._sampling_params(body)
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise ValueError("top_logprobs needs logprobs to be true")
            messages = [message.for_template() for message in body.messages]
            prompts = [self._chat_ids(messages, cache_salt)]
            pin = self._pin(messages)
            num_logprobs = body.top_logprobs if body.logprobs else None
        else:
            prompts = self._completion_ids(body)
            pin = 0
            num_logprobs = body.logprobs

        requests = []
        for index, ids in enumerate(prompts):
            length = min(params.max_new_tokens, self._longest_reply(len(ids)))
            seed = secrets.randbits(63) if body.seed is None else body.seed
            choices = {
                index * body.n + sample: params.model_copy(
                    update={"seed": seed + sample, "max_new_tokens": length}
                )
                for sample in range(body.n)
            }
            requests.append(
                Request(
                    request_id,
                    ids,
                    choices,
                    pin=pin,
                    num_logprobs=num_logprobs,
                    cache_salt=cache_salt,
                    is_chat=isinstance(body, ChatRequest),
                )
            )
        return requests

    def _completion_ids(self, body: CompletionRequest) -> list[np.ndarray]:
        prompts = body.prompts()
        if len(prompts) * body.n > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts may be {MAX_CHOICES} at most")
        if not all(map(len, prompts)):
            raise ValueError("the prompt is empty")
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        ids = {index: self._ids(prompts[index]) for index in longest_first}
        return [ids[index] for index in range(len(prompts))]

    def _ids(self, prompt: Prompt) -> np.ndarray:
        return to_ids(prompt, self.tokenizer, self.engine, check=self._check_length)

    def _chat_ids(self, messages: list[Message], cache_salt: str) -> np.ndarray:
        """Tokenize a chat. If it extends a cached conversation, its earlier replies keep their ids.

        A model does not always write a word with the tokens that the tokenizer would give it.
        """
        ids = self._ids(messages)
        first_turn = list(itertools.takewhile(lambda m: m["role"] != "assistant", messages))
        if not 0 < len(first_turn) < len(messages):
            return ids
        # Reuse a conversation's tokenization only if it holds this chat's whole first turn. Any
        # other may be a stranger's, who must have no say in how this prompt is tokenized.
        opening = ids[: len(self._ids(first_turn)) - 1]
        related = [
            text.tolist()
            for text in self.pool.cached_texts(cache_salt)
            if shared_length(text, opening) == len(opening)
        ]
        for history in sorted(related, key=len, reverse=True):
            retokenized = self.tokenizer.retokenize(ids.tolist(), history)
            if retokenized[: len(history)] == history:
                return np.array(retokenized)
        return ids

    def _pin(self, messages: Sequence[Message]) -> int:
        """Return the number of tokens to pin: those of the system messages that open a chat."""
        system = list(itertools.takewhile(lambda m: m["role"] == "system", messages))
        if not system or not self.pins_system_messages:
            return 0
        length = system_prefix_length(system, self.tokenizer)
        most = self.engine.unsharded.most_pinned
        if self.engine.recaller is not None:  # what does not fit can be recalled
            length = min(length, self.engine.recaller.most_pinned)
        elif length > most:
            raise ValueError(
                f"the system message takes {length} tokens, but only {most} can be pinned: "
                "shorten it, or start the server with a larger --budget or --no-pin"
            )
        self.engine.check_pins([length])
        return length

    def _sampling_params(self, body: ChatRequest | CompletionRequest) -> SamplingParams:
        """Return the model's own settings, with those that the body changes."""
        defaults = self.model.default_params(OPENAI_DEFAULTS)
        given = body.model_dump(include=SAMPLING_FIELDS)
        given["max_new_tokens"] = (
            body.max_completion_tokens or body.max_tokens or self.max_new_tokens
        )
        given["stop_strings"] = [body.stop] if isinstance(body.stop, str) else list(body.stop)
        if body.ignore_eos:
            given["eos_token_id"] = None
        else:  # a client does not know the strings with which this model ends its turn
            given["stop_strings"] += defaults.stop_strings
        if body.top_k is not None:
            given["top_k"] = max(body.top_k, 0)  # -1 means all in other servers
        params = defaults.updated(given)
        self.model.reply_factory.check(params)
        return params

    def _check_length(self, prompt_length: int) -> None:
        self.engine.check_length(prompt_length)
        if self._longest_reply(prompt_length) < 1:
            raise ValueError(
                f"the prompt has at least {prompt_length} tokens, but this model's context has "
                f"{self.engine.bounds.longest}, and recall is off"
            )

    def _longest_reply(self, prompt_length: int) -> int:
        """Return the most tokens of a reply. Passing the position limit would stop the batch."""
        longest = self.engine.bounds.longest
        if self.engine.recaller is not None or longest is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, longest - prompt_length + 1)  # the last token is never fed
