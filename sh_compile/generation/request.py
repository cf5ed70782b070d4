"""What the scheduler is given, and what it reports."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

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
    cache_salt: str = ""  # only requests with the same salt may reuse each other's caches
    is_chat: bool = False  # a reply is then a text of its own, and does not continue the prompt's

    @property
    def preceding_tokens(self) -> np.ndarray:
        """The tokens of the text that a reply continues, the last one first."""
        return self.prompt[:0] if self.is_chat else self.prompt[::-1]


class TokenOutput(NamedTuple):
    """A reply has got one more token."""

    request_id: int
    choice: int
    token: int
    text: str  # what has become certain with this token; it may be empty
    finish_reason: FinishReason | None
    logprobs: list[tuple[int, float]]  # of this token, and then of the alternatives
    num_cached_tokens: int  # of the prompt, which did not have to be prefilled again


class Failure(NamedTuple):
    """A request has ended with an error. The scheduler has dropped all of its replies."""

    request_id: int
    error: Exception


Event = TokenOutput | Failure
