"""What the scheduler is given, and what it reports."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..runtime import DraftUse, join_ranges
from .output import FREE_TEXT, OutputFormat, ToolCall
from .params import SamplingParams
from .stopping import FinishReason


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and the replies that are wanted to it. The prompt is prefilled once for all."""

    id: int  # the prompts of one call share it, and are aborted together
    prompt: np.ndarray  # checked token ids: the whole text so far
    choices: dict[int, SamplingParams]  # for each reply, by its index among the call's replies
    pin: int = 0  # so many first tokens are never evicted
    num_logprobs: int | None = None  # alternatives to report with each token's log-probability
    num_prompt_logprobs: int | None = None  # the same for the prompt's tokens, in a `CachePool`
    cache_salt: str = ""  # only requests with the same salt may reuse each other's caches
    system_length: int = 0  # the first tokens, which hold system messages and tools' definitions
    is_chat: bool = False  # a reply is then a text of its own, and does not continue the prompt's
    output_format: OutputFormat = FREE_TEXT

    @property
    def preceding_tokens(self) -> np.ndarray:
        """The tokens of the text that a reply continues, the last one first."""
        return self.prompt[:0] if self.is_chat else self.prompt[::-1]


class PromptLogprobs(NamedTuple):
    """For each token of a prompt but the first: that token, and then the likeliest ones."""

    ids: np.ndarray  # [prompt - 1, 1 + alternatives]
    values: np.ndarray  # their log-probabilities, in the same shape

    def pairs(self, index: int) -> list[tuple[int, float]]:
        """Return (id, log-probability) for the prompt's token ``index``, and its alternatives."""
        ids, values = self.ids[index - 1].tolist(), self.values[index - 1].tolist()
        return list(zip(ids, values, strict=True))


class CacheUse(NamedTuple):
    """What the budget has meant for one reply so far."""

    evicted: int = 0  # the tokens of the prompt and the reply that the cache has no slots for
    # The (start, stop) in those tokens of all spans that recall has had back during the reply.
    recalled: tuple[tuple[int, int], ...] = ()

    def updated(self, evicted: int, spans: list[tuple[int, int]]) -> "CacheUse":
        """Add the spans that are back now. Those that touch or overlap are joined."""
        return CacheUse(evicted, tuple(join_ranges([*self.recalled, *spans])))


class TokenOutput(NamedTuple):
    """A reply has got one more token."""

    request_id: int
    choice: int
    token: int
    # What has become certain with this token: of the answer, the reasoning, and the calls of tools.
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: FinishReason | None
    logprobs: list[tuple[int, float]]  # of this token, and then of the alternatives
    prompt_logprobs: PromptLogprobs | None
    num_cached_tokens: int  # of the prompt, which did not have to be prefilled again
    cache_use: CacheUse
    draft_use: DraftUse


class Failure(NamedTuple):
    """A request has ended with an error. The scheduler has dropped all of its replies."""

    request_id: int
    error: Exception


Event = TokenOutput | Failure
