"""Builds responses in OpenAI's shapes from a request's tokens, at once or as a stream."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi.responses import JSONResponse

from ..generation import Request, Tokenizer, TokenOutput
from .errors import ApiError

Json = dict[str, Any]

FINISH_REASONS = {
    None: None,
    "eos": "stop",
    "stop_string": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
}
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
        self._labels: dict[int, str] = {}
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def full_response(self, outputs: AsyncIterator[TokenOutput]) -> JSONResponse:
        """Wait for all tokens, and return the response. It may be large, so a thread builds it."""
        async for output in outputs:
            self.outputs[output.choice].append(output)
        return await asyncio.to_thread(lambda: JSONResponse(self._whole()))

    def _whole(self) -> Json:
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
                if self._is_costly(output):
                    yield await asyncio.to_thread(self._chunk, header, output)
                else:
                    yield self._chunk(header, output)
            if include_usage:
                yield _event(header | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _chunk(self, header: Json, output: TokenOutput) -> str:
        return _event(header | {"choices": [self._choice([output], is_chunk=True)]})

    def _choice(self, outputs: Sequence[TokenOutput], *, is_chunk: bool) -> Json:
        last = outputs[-1]
        is_first = len(self.outputs[last.choice]) == len(outputs)
        choice = {
            "index": last.choice,
            "finish_reason": FINISH_REASONS[last.finish_reason],
            **self._content(outputs, is_chunk=is_chunk, is_first=is_first),
            "logprobs": self._logprobs(outputs, is_first=is_first) if last.logprobs else None,
        }
        if last.finish_reason is not None:
            evicted, recalled = last.cache_use
            choice["cache"] = {"evicted_tokens": evicted, "recalled_spans": recalled}
        return choice

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt) for request in self.requests)
        completion_tokens = sum(len(self._generated(each)) for each in self.outputs.values())
        first_choices = (self.outputs.get(min(request.choices)) for request in self.requests)
        cached_tokens = sum(outputs[0].num_cached_tokens for outputs in first_choices if outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _token_label(self, token: int) -> str:
        if token not in self._labels:
            self._labels[token] = self._new_label(token)
        return self._labels[token]

    def _new_label(self, token: int) -> str:
        """Return a token's text, or for a part of a character OpenAI's ``bytes:\\xf0\\x9f``."""
        utf8 = self.tokenizer.token_bytes(token)
        if utf8 is None:
            return self.tokenizer.token_text(token)
        try:
            return utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)

    def _is_costly(self, output: TokenOutput) -> bool:
        """Whether a token's chunk takes so long to build that other requests would wait."""
        return False

    def _generated(self, outputs: Sequence[TokenOutput]) -> Sequence[TokenOutput]:
        """Return those of a reply's tokens that the client has asked for."""
        return outputs

    @abstractmethod
    def _content(self, outputs: Sequence[TokenOutput], *, is_chunk: bool, is_first: bool) -> Json:
        """Return the fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, outputs: Sequence[TokenOutput], *, is_first: bool) -> Json:
        """Describe the next tokens of one choice, and their alternatives."""


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
