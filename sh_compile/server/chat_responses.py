"""The choices of a chat's response: a message with reasoning and tool calls, or deltas of it."""

from collections import Counter
from collections.abc import Sequence

from ..generation import Request, Tokenizer, TokenOutput
from .responses import LOWEST_LOGPROB, Json, ResponseBuilder


class ChatResponseBuilder(ResponseBuilder):
    """Builds the response of ``/v1/chat/completions``."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, model: str, requests: Sequence[Request], tokenizer: Tokenizer) -> None:
        super().__init__(model, requests, tokenizer)
        self._num_calls = Counter[int]()  # that have been streamed, by choice

    def _content(self, outputs: Sequence[TokenOutput], *, is_chunk: bool, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "refusal": None} if is_first else {}
        message["content"] = "".join(output.text for output in outputs)
        if reasoning := "".join(output.reasoning for output in outputs):
            message["reasoning_content"] = reasoning
        calls = [call.as_json() for output in outputs for call in output.tool_calls]
        if calls and is_chunk:
            choice = outputs[0].choice
            numbered = enumerate(calls, self._num_calls[choice])
            message["tool_calls"] = [{"index": index, **call} for index, call in numbered]
            self._num_calls[choice] += len(calls)
        elif calls:
            message["tool_calls"] = calls
            message["content"] = message["content"] or None
        return {"delta" if is_chunk else "message": message}

    def _logprobs(self, outputs: Sequence[TokenOutput], *, is_first: bool) -> Json:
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
