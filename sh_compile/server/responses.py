"""Builds responses in OpenAI's shapes from a request's tokens, at once or as a stream."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ..generation import Detokenizer, Request, Tokenizer, TokenOutput
from .errors import RequestFailedError

Json = dict[str, Any]

FINISH_REASONS = {None: None, "eos": "stop", "stop_string": "stop", "length": "length"}
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder(ABC):
    """Builds the response to one HTTP request. A subclass gives the shape of a choice."""

    id_prefix: str
    object_type: str
    chunk_object_type: str

    def __init__(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        self.requests = requests
        self.tokenizer = tokenizer
        self.outputs = defaultdict[int, list[TokenOutput]](list)  # so far, by choice
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def full_response(self, outputs: AsyncIterator[TokenOutput]) -> Json:
        """Wait for all tokens, and return the response."""
        async for output in outputs:
            self.outputs[output.choice].append(output)
        choices = [self._choice(reply, is_chunk=False) for _, reply in sorted(self.outputs.items())]
        usage = self._usage()
        return self._header | {"object": self.object_type, "choices": choices, "usage": usage}

    async def stream_events(
        self, outputs: AsyncIterator[TokenOutput], *, include_usage: bool
    ) -> AsyncIterator[str]:
        """Yield a server-sent event for each token."""
        header: Json = self._header | {"object": self.chunk_object_type}
        if include_usage:
            header["usage"] = None
        try:
            async for output in outputs:
                self.outputs[output.choice].append(output)
                yield _event(header | {"choices": [self._choice([output], is_chunk=True)]})
            if include_usage:
                yield _event(header | {"choices": [], "usage": self._usage()})
        except RequestFailedError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _choice(self, outputs: Sequence[TokenOutput], *, is_chunk: bool) -> Json:
        last = outputs[-1]
        text = "".join(output.text for output in outputs)
        is_first = len(self.outputs[last.choice]) == len(outputs)
        return {
            "index": last.choice,
            **self._content(text, is_chunk=is_chunk, is_first=is_first),
            "logprobs": self._logprobs(outputs) if last.logprobs else None,
            "finish_reason": FINISH_REASONS[last.finish_reason],
        }

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.requests)
        completion_tokens = sum(map(len, self.outputs.values()))
        first_choices = (self.outputs.get(min(request.choices)) for request in self.requests)
        cached_tokens = sum(outputs[0].num_cached_tokens for outputs in first_choices if outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _token_label(self, token: int) -> str:
        """Return a token's text, or for a part of a character OpenAI's ``bytes:\\xf0\\x9f``."""
        utf8 = self.tokenizer.token_bytes(token)
        if utf8 is None:
            return self.tokenizer.token_text(token)
        try:
            return utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)

    @abstractmethod
    def _content(self, text: str, *, is_chunk: bool, is_first: bool) -> Json:
        """Return the fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, outputs: Sequence[TokenOutput]) -> Json:
        """Describe the next tokens of one choice, and their alternatives."""


class ChatResponseBuilder(ResponseBuilder):
    """Builds the response of ``/v1/chat/completions``."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def _content(self, text: str, *, is_chunk: bool, is_first: bool) -> Json:
        opening = {"role": "assistant", "refusal": None} if is_first else {}
        return {"delta" if is_chunk else "message": opening | {"content": text}}

    def _logprobs(self, outputs: Sequence[TokenOutput]) -> Json:
        content = []
        for output in outputs:
            chosen, *alternatives = (self._entry(*pair) for pair in output.logprobs)
            content.append(chosen | {"top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        utf8 = self.tokenizer.token_bytes(token)
        return {
            "token": self._token_label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": None if utf8 is None else list(utf8),
        }


class CompletionResponseBuilder(ResponseBuilder):
    """Builds the response of ``/v1/completions``."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        super().__init__(model, requests, tokenizer)
        self._offsets = {
            choice: _TextOffsets(Detokenizer(tokenizer, request.preceding_tokens))
            for request in requests
            for choice in request.choices
        }

    def _content(self, text: str, *, is_chunk: bool, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, outputs: Sequence[TokenOutput]) -> Json:
        last = outputs[-1]
        offsets = [self._offsets[last.choice].advance(output.token) for output in outputs]
        if last.finish_reason is not None:  # the tokens of a stop string are not in the text
            length = sum(len(output.text) for output in self.outputs[last.choice])
            offsets = [min(offset, length) for offset in offsets]
        return {
            "tokens": [self._token_label(output.token) for output in outputs],
            "token_logprobs": [max(output.logprobs[0][1], LOWEST_LOGPROB) for output in outputs],
            "top_logprobs": [self._top_logprobs(output) for output in outputs],
            "text_offset": offsets,
        }

    def _top_logprobs(self, output: TokenOutput) -> dict[str, float]:
        """Map labels to log-probabilities. A token whose label is taken goes by its id."""
        top: dict[str, float] = {}
        for token, logprob in dict(output.logprobs).items():
            label = self._token_label(token)
            top[f"token_id:{token}" if label in top else label] = max(logprob, LOWEST_LOGPROB)
        return top


class _TextOffsets:
    """Follows one reply, to say at which character each token begins."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._length = 0

    def advance(self, token: int) -> int:
        """Return the next token's offset. All the parts of one character have that character's."""
        start = self._length
        text = self._detokenizer.add(token, is_last=False)
        self._length += len(text)
        token_text = self._detokenizer.tokenizer.token_text(token)
        # The text may begin with earlier tokens' invalid bytes, which this token comes after.
        return self._length - len(token_text) if text.endswith(token_text) else start


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
