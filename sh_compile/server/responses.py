"""What clients get: a request's tokens in OpenAI's shapes, at once or as they come."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ..generation import Request, Tokenizer, TokenOutput
from .request_queue import RequestFailedError

Json = dict[str, Any]

FINISH = {None: None, "eos": "stop", "stop_string": "stop", "length": "length"}
IMPOSSIBLE = -9999.0  # JSON has no infinity


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Answer:
    """To one request. A subclass gives the shape of a choice."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self.head["model"] = model
        self.requests = requests
        self.tokenizer = tokenizer
        self.tokens = defaultdict[int, list[TokenOutput]](list)  # by choice
        self.before = tokenizer.encode("a", special=False)  # alone, a token may lose its space

    async def whole(self, tokens: AsyncIterator[TokenOutput]) -> Json:
        async for token in tokens:
            self.tokens[token.choice].append(token)
        choices = [self._choice(some, streamed=False) for _, some in sorted(self.tokens.items())]
        return self.head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(
        self, tokens: AsyncIterator[TokenOutput], with_usage: bool
    ) -> AsyncIterator[str]:
        head = self.head | {"object": self.chunk_kind} | ({"usage": None} if with_usage else {})
        try:
            async for token in tokens:
                self.tokens[token.choice].append(token)
                yield _event(head | {"choices": [self._choice([token], streamed=True)]})
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except RequestFailedError as error:
            yield _event(error_body(500, str(error)))
        yield "data: [DONE]\n\n"

    def _choice(self, tokens: Sequence[TokenOutput], streamed: bool) -> Json:
        last = tokens[-1]
        text = "".join(token.text for token in tokens)
        return {
            "index": last.choice,
            **self._content(text, streamed, is_first=len(self.tokens[last.choice]) == len(tokens)),
            "logprobs": self._logprobs(tokens) if last.logprobs else None,
            "finish_reason": FINISH[last.finish_reason],
        }

    def _usage(self) -> Json:
        read = sum(len(w.prompt) for w in self.requests)
        written = sum(map(len, self.tokens.values()))
        firsts = (self.tokens.get(min(request.choices)) for request in self.requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {
                "cached_tokens": sum(x[0].num_cached_tokens for x in firsts if x)
            },
        }

    def _spelled(self, token: TokenOutput) -> list[tuple[str, float]]:
        """The token with its log-probability, and then the alternatives."""
        start = len(self.tokenizer.decode(self.before))
        return [
            (self.tokenizer.decode([*self.before, t], special=True)[start:], max(x, IMPOSSIBLE))
            for t, x in token.logprobs
        ]

    def _content(self, text: str, streamed: bool, is_first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, tokens: Sequence[TokenOutput]) -> Json:
        raise NotImplementedError


class ChatAnswer(Answer):
    prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _content(self, text: str, streamed: bool, is_first: bool) -> Json:
        opening = {"role": "assistant", "refusal": None} if is_first else {}
        return {"delta" if streamed else "message": opening | {"content": text}}

    def _logprobs(self, tokens: Sequence[TokenOutput]) -> Json:
        def entry(text: str, logprob: float) -> Json:
            is_whole = "\ufffd" not in text  # and not a part of a character
            return {
                "token": text,
                "logprob": logprob,
                "bytes": [*text.encode()] if is_whole else None,
            }

        content = [
            entry(*own) | {"top_logprobs": [entry(*other) for other in others]}
            for own, *others in map(self._spelled, tokens)
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        super().__init__(model, requests, tokenizer)
        self.offsets = defaultdict[int, int](int)  # of each choice's next token, in its reply

    def _content(self, text: str, streamed: bool, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[TokenOutput]) -> Json:
        columns = defaultdict[str, list[Any]](list)
        for token in tokens:
            (text, logprob), *others = self._spelled(token)
            columns["tokens"].append(text)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(dict([*reversed(others), (text, logprob)]))
            columns["text_offset"].append(self.offsets[token.choice])
            self.offsets[token.choice] += len(text)
        return columns


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
