"""The choices of a completion's response. With ``echo``, each begins with its prompt."""

from collections.abc import Sequence

from ..generation import Detokenizer, Request, Tokenizer, TokenOutput
from .protocol import CompletionRequest
from .responses import LOWEST_LOGPROB, Json, ResponseBuilder

Logprobs = list[tuple[int, float]]  # (id, log-probability) of a token, and then of its alternatives


class CompletionResponseBuilder(ResponseBuilder):
    """Builds the response of ``/v1/completions``."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(
        self, model: str, requests: Sequence[Request], tokenizer: Tokenizer, body: CompletionRequest
    ) -> None:
        super().__init__(model, requests, tokenizer)
        self._echoes = body.echo
        self._only_echoes = body.max_tokens == 0 and body.max_completion_tokens is None
        self._request_of = {choice: request for request in requests for choice in request.choices}
        self._offsets = {
            choice: _TextOffsets(Detokenizer(tokenizer, request.preceding_tokens))
            for choice, request in self._request_of.items()
        }
        given = body.prompts()
        self._given_prompts = {choice: given[choice // body.n] for choice in self._request_of}
        self._echoed: dict[int, str] = {}  # the prompt's text, by choice

    def _is_costly(self, output: TokenOutput) -> bool:
        return self._echoes and len(self.outputs[output.choice]) == 1

    def _generated(self, outputs: Sequence[TokenOutput]) -> Sequence[TokenOutput]:
        return [] if self._only_echoes else outputs

    def _content(self, outputs: Sequence[TokenOutput], *, is_chunk: bool, is_first: bool) -> Json:
        choice = outputs[0].choice
        text = "".join(output.text for output in self._generated(outputs))
        if self._echoes and is_first:
            prompt = self._given_prompts[choice]
            if not isinstance(prompt, str):
                prompt = self.tokenizer.decode(list(map(int, prompt)), special=True)
            self._echoed[choice] = prompt
            text = prompt + text
        return {"text": text, "finish_reason": "length"} if self._only_echoes else {"text": text}

    def _logprobs(self, outputs: Sequence[TokenOutput], *, is_first: bool) -> Json:
        last = outputs[-1]
        generated = self._generated(outputs)
        offsets = [self._offsets[last.choice].advance(output.token) for output in generated]
        if last.finish_reason is not None:  # the tokens of a stop string are not in the text
            length = sum(len(output.text) for output in self.outputs[last.choice])
            offsets = [min(offset, length) for offset in offsets]
        echoed = self._echoed.get(last.choice, "")
        offsets = [len(echoed) + offset for offset in offsets]
        tokens = [output.token for output in generated]
        scores: list[Logprobs | None] = [output.logprobs for output in generated]

        if is_first and last.prompt_logprobs is not None:
            prompt = self._request_of[last.choice].prompt.tolist()
            in_prompt = _TextOffsets(Detokenizer(self.tokenizer), echoed)
            offsets = [*map(in_prompt.advance, prompt), *offsets]
            tokens = prompt + tokens
            # Nothing comes before the first token, so it has no probability.
            scores = [None, *map(last.prompt_logprobs.pairs, range(1, len(prompt))), *scores]
        return {
            "tokens": list(map(self._token_label, tokens)),
            "token_logprobs": [max(x[0][1], LOWEST_LOGPROB) if x else None for x in scores],
            "top_logprobs": [self._top_logprobs(x) if x else None for x in scores],
            "text_offset": offsets,
        }

    def _top_logprobs(self, logprobs: Logprobs) -> dict[str, float]:
        """Map labels to log-probabilities. A token whose label is taken goes by its id."""
        top: dict[str, float] = {}
        for token, logprob in dict(logprobs).items():
            label = self._token_label(token)
            top[f"token_id:{token}" if label in top else label] = max(logprob, LOWEST_LOGPROB)
        return top


class _TextOffsets:
    """Follows one text, to say at which character each token begins."""

    def __init__(self, detokenizer: Detokenizer, echoed: str = "") -> None:
        """``echoed`` is the text if it is a prompt, which unlike a reply spells special tokens."""
        self._echoed = echoed
        self._detokenizer = detokenizer
        self._length = 0

    def advance(self, token: int) -> int:
        """Return the next token's offset. All the parts of one character have that character's."""
        start = self._length
        special = self._detokenizer.skipped_text(token)
        if special and self._echoed.startswith(special, start):
            self._length += len(special)
            return start
        text = self._detokenizer.add(token, is_last=False)
        self._length += len(text)
        token_text = self._detokenizer.tokenizer.token_text(token)
        # The text may begin with earlier tokens' invalid bytes, which this token comes after.
        return self._length - len(token_text) if text.endswith(token_text) else start
