"""Where a reply ends: at an end-of-sequence token, at a stop string, or at its length."""

from typing import Literal

from .params import SamplingParams

FinishReason = Literal["eos", "stop_string", "length"]


class StopChecker:
    """Follows one reply. It holds back text that may turn out to begin a stop string."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.finish_reason: FinishReason | None = None
        self._num_tokens = 0
        self._held_back = ""

    def add_token(self, token: int) -> None:
        self._num_tokens += 1
        if token in self.params.eos_token_id:
            self.finish_reason = "eos"
        elif self._num_tokens == self.params.max_new_tokens:
            self.finish_reason = "length"

    def add_text(self, new_text: str) -> str:
        """Take the latest token's text, and return the text that is now sure to be in the reply."""
        text = self._held_back + new_text
        stops = self.params.stop_strings
        matches = [text.index(stop) for stop in stops if stop in text]
        if matches:
            self.finish_reason = "stop_string"
            return text[: min(matches)]
        certain = len(text)
        if self.finish_reason is None:
            for start in range(len(text)):
                if any(stop.startswith(text[start:]) for stop in stops):
                    certain = start
                    break
        self._held_back = text[certain:]
        return text[:certain]
