"""Turns an HTTP request into requests for the scheduler. All refusals happen here.

A *pin* is the number of a prompt's first tokens that are never evicted. With *recall*, evicted text
can come back, and a text may be longer than the model's context. Only requests with the same
``cache_salt`` may reuse each other's caches.
"""

import secrets
from dataclasses import dataclass

import numpy as np

from ..generation import (
    CHAT_OPTIONS,
    ChatOptions,
    Prompt,
    Request,
    SamplingParams,
    Tokenizer,
    fitting_pin,
    system_prefix_length,
    to_ids,
)
from ..loading import LoadedModel
from ..runtime import Engine
from .protocol import MAX_CHOICES, ChatRequest, CompletionRequest

MOST_ECHOED = 2**18  # tokens and alternatives in one response, which is built in memory
OPENAI_DEFAULTS = {"do_sample": True, "top_k": 0}  # where they differ from transformers'
# The fields of a request that mean the same in SamplingParams.
SAMPLING_FIELDS = {
    "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logit_bias",
}  # fmt: skip


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes prompts, and settles each reply's sampling settings. It runs in HTTP's threads."""

    model: LoadedModel
    max_new_tokens: int  # of any reply
    pins_system_messages: bool
    speculate: bool = True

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
        options = ChatOptions.checked(**{name: getattr(body, name, None) for name in CHAT_OPTIONS})
        system_length = 0
        num_prompt_logprobs = None
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise ValueError("top_logprobs needs logprobs to be true")
            messages = [message.for_template() for message in body.messages]
            prompts = [self._ids(messages, options)]
            system_length = system_prefix_length(messages, prompts[0], self.tokenizer, options)
            num_logprobs = body.top_logprobs if body.logprobs else None
        else:
            prompts = self._completion_ids(body, options)
            num_logprobs = body.logprobs
            if body.echo:
                num_prompt_logprobs = body.logprobs
        is_chat = isinstance(body, ChatRequest)
        formats = self.model.reply_factory.formats
        output_format = formats.for_request(
            prompts[0], options, params, is_chat=is_chat, cache_salt=cache_salt
        )
        pin = fitting_pin(system_length, self.engine) if self.pins_system_messages else 0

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
                    num_prompt_logprobs=num_prompt_logprobs,
                    cache_salt=cache_salt,
                    system_length=system_length,
                    is_chat=is_chat,
                    output_format=output_format,
                )
            )
        return requests

    def _completion_ids(self, body: CompletionRequest, options: ChatOptions) -> list[np.ndarray]:
        """Return each prompt's ids. Raise if one is empty, or the response would be too large."""
        prompts = body.prompts()
        if len(prompts) * body.n > MAX_CHOICES:
            raise ValueError(f"n times the number of prompts may be {MAX_CHOICES} at most")
        if not all(map(len, prompts)):
            raise ValueError("the prompt is empty")
        # One that is too long is then refused before the others are tokenized.
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        ids = {index: self._ids(prompts[index], options) for index in longest_first}
        echoed = sum(map(len, ids.values())) * body.n * (1 + (body.logprobs or 0))
        if body.echo and echoed > MOST_ECHOED:
            raise ValueError(
                f"echo would return {echoed} tokens and alternatives, but {MOST_ECHOED} is the most"
            )
        return [ids[index] for index in range(len(prompts))]

    def _ids(self, prompt: Prompt, options: ChatOptions) -> np.ndarray:
        """Tokenize a prompt, and check its length.

        The ids of cached prompts are not reused, or a cache hit could change a reply.
        """
        return to_ids(
            prompt, self.tokenizer, self.engine, check=self._check_length, options=options
        )

    def _sampling_params(self, body: ChatRequest | CompletionRequest) -> SamplingParams:
        """Return the model's own settings, with those that the body changes."""
        defaults = self.model.default_params(OPENAI_DEFAULTS)
        given = body.model_dump(include=SAMPLING_FIELDS)
        given["speculate"] = self.speculate
        limits = body.max_completion_tokens, body.max_tokens, self.max_new_tokens
        limit = next(each for each in limits if each is not None)
        # At least one token is generated. With a limit of 0, the response leaves it out.
        given["max_new_tokens"] = max(limit, 1)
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
        self.engine.limits.check_length(prompt_length)
        if self._longest_reply(prompt_length) < 1:
            raise ValueError(
                f"the prompt has at least {prompt_length} tokens, but this model's context has "
                f"{self.engine.bounds.longest}, and recall is off"
            )

    def _longest_reply(self, prompt_length: int) -> int:
        """Return the most tokens that a reply may have.

        Without recall it must end at the position limit. To pass that would stop the whole batch.
        """
        longest = self.engine.bounds.longest
        if self.engine.recaller is not None or longest is None:
            return self.max_new_tokens
        return min(self.max_new_tokens, longest - prompt_length + 1)  # the last token is never fed
