"""One reply while it is generated: its sampling state, its text, and whether it has ended."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..runtime import Device
from .detokenizer import Detokenizer
from .logits_processors import LogitsProcessor, processors_for
from .params import SamplingParams
from .request import Request, TokenOutput
from .sampler import Sample, SamplingState
from .stopping import StopChecker
from .tokenizer import Tokenizer

# Given a reply's settings and its prompt, this returns a processor that applies some of them in its
# own way, and the settings that are left for our sampler.
ExtraProcessor = Callable[[SamplingParams, np.ndarray], tuple[LogitsProcessor, SamplingParams]]


class Reply:
    """One of a request's choices."""

    def __init__(
        self,
        request: Request,
        choice: int,
        sampling: SamplingState,
        detokenizer: Detokenizer | None,
        num_cached_tokens: int,
    ) -> None:
        self.request = request
        self.choice = choice
        self.sampling = sampling
        self.last_token: int | None = None
        self._detokenizer = detokenizer
        self._stop_checker = StopChecker(request.choices[choice])
        self._num_cached_tokens = num_cached_tokens

    @property
    def is_finished(self) -> bool:
        return self._stop_checker.finish_reason is not None

    def append(self, sample: Sample) -> TokenOutput:
        """Add the token that the sampler has chosen, and return what to tell the caller."""
        if sample.token is None:
            raise ValueError("no token can be chosen: all are barred, or the logits are not finite")
        self.last_token = sample.token
        self._stop_checker.add_token(sample.token)
        text = ""
        if self._detokenizer is not None:
            text = self._detokenizer.add(sample.token, is_last=self.is_finished)
            text = self._stop_checker.add_text(text, self._detokenizer.skipped_text(sample.token))
        return TokenOutput(
            request_id=self.request.id,
            choice=self.choice,
            token=sample.token,
            text=text,
            finish_reason=self._stop_checker.finish_reason,
            logprobs=sample.logprobs,
            num_cached_tokens=self._num_cached_tokens,
        )


@dataclass(frozen=True)
class ReplyFactory:
    """Starts replies for one model."""

    vocab_size: int
    device: Device  # on which the sampler works
    tokenizer: Tokenizer | None  # without one, replies have ids but no text
    extra_processor: ExtraProcessor | None = None

    def check(self, params: SamplingParams) -> None:
        """Raise if this model cannot honour a reply's settings."""
        params.check_token_ids(self.vocab_size)
        if params.stop_strings and self.tokenizer is None:
            raise ValueError("stop_strings need a tokenizer, and this folder has none")

    def start(self, request: Request, choice: int, num_cached_tokens: int) -> Reply:
        params = request.choices[choice]
        extra = []
        if self.extra_processor is not None:
            processor, params = self.extra_processor(params, request.prompt)
            extra.append(processor)
        with self.device.plain_mode():
            processors = processors_for(params, request.prompt, self.vocab_size, self.device)
        sampling = SamplingState(params, processors + extra, request.num_logprobs)
        detokenizer = None
        if self.tokenizer is not None:
            detokenizer = Detokenizer(self.tokenizer, request.preceding_tokens)
        return Reply(request, choice, sampling, detokenizer, num_cached_tokens)
