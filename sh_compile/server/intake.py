"""From a request to work for the scheduler. Whatever can be refused is refused here."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..generation import Sampler, SamplingParams, Tokenizer, as_batch, opening_length, to_ids
from ..runtime import Engine, shared_length
from .requests import MOST_CHOICES, Chat, Completion, Request
from .scheduler import Work

OPENAI = {"do_sample": True, "top_k": 0}  # its defaults, where transformers has others
SAME_NAME = {
    "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logit_bias",
}  # fmt: skip


@dataclass(frozen=True)
class Intake:
    engine: Engine
    tokenizer: Tokenizer
    generation_config: Mapping[str, Any]
    most_tokens: int  # of a reply
    pins: bool  # system messages

    def works(
        self, number: int, request: Chat | Completion, kept: Sequence[np.ndarray]
    ) -> list[Work]:
        """One for each prompt."""
        prompts: Sequence[Any]
        if isinstance(request, Chat):
            if request.top_logprobs and not request.logprobs:
                raise ValueError("top_logprobs needs logprobs to be true")
            messages = [message.for_template() for message in request.messages]
            pin = self._pin(messages)
            prompts = [self._chat(messages, kept)]
            alternatives = request.top_logprobs if request.logprobs else None
        else:
            prompts = as_batch(request.prompt)[0]
            pin = 0
            alternatives = request.logprobs
        if len(prompts) * request.n > MOST_CHOICES:
            raise ValueError(f"n times the number of prompts may be {MOST_CHOICES} at most")

        works = []
        seed = secrets.randbits(63) if request.seed is None else request.seed
        for index, prompt in enumerate(prompts):
            ids = to_ids(prompt, [], self.tokenizer, self.engine)
            settings = self._settings(request, ids)
            choices = {
                index * request.n + n: settings.but({"seed": seed + n}) for n in range(request.n)
            }
            works.append(Work(number, ids, choices, pin, alternatives))
            seed += request.n * (request.seed is None)
        return works

    def _chat(self, messages: list[dict[str, str]], kept: Sequence[np.ndarray]) -> list[int]:
        """Its ids, with the model's own for its replies if it extends a kept conversation."""
        ids = to_ids(messages, [], self.tokenizer, self.engine).tolist()
        first = list(itertools.takewhile(lambda m: m["role"] != "assistant", messages))
        if not 0 < len(first) < len(messages):
            return ids
        # A text without the whole first turn may be a stranger's, and has no say in the spelling.
        least = len(to_ids(first, [], self.tokenizer, self.engine)) - 1
        related = (text.tolist() for text in kept if shared_length(text, ids[:least]) == least)
        for history in sorted(related, key=len, reverse=True):
            if (spelled := self.tokenizer.retokenize(ids, history))[: len(history)] == history:
                return spelled
        return ids

    def _pin(self, messages: Sequence[dict[str, str]]) -> int:
        system = list(itertools.takewhile(lambda m: m["role"] == "system", messages))
        length = opening_length(system, self.tokenizer) if system else 0
        if self.pins and length > self.engine.most_pinned:
            raise ValueError(
                f"the system message takes {length} tokens, but only {self.engine.most_pinned} can "
                "be pinned: shorten it, or start the server with a larger --budget or --no-pin"
            )
        self.engine.check_pins([pin := length * self.pins])
        return pin

    def _settings(self, request: Request, prompt: np.ndarray) -> SamplingParams:
        wanted = request.max_completion_tokens or request.max_tokens or self.most_tokens
        given = request.model_dump(include=SAME_NAME) | {
            "max_new_tokens": min(wanted, self.most_tokens, self._room(prompt)),
            "top_k": request.top_k and max(request.top_k, 0),
            "stop_strings": request.stop,
            **({"eos_token_id": None} if request.ignore_eos else {}),
        }
        settings = SamplingParams.from_config(OPENAI | dict(self.generation_config)).but(given)
        Sampler(settings, prompt, self.engine.bounds.vocab_size)  # which checks the bias's ids
        return settings

    def _room(self, prompt: np.ndarray) -> int:
        """A row that passed the position limit would stop the whole batch."""
        if self.engine.layout.recall or (longest := self.engine.bounds.longest) is None:
            return self.most_tokens
        if len(prompt) > longest:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, but this model's context has {longest}, "
                "and recall is off"
            )
        return longest - len(prompt) + 1  # the last token is never read
