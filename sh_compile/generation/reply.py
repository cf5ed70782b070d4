"""One reply while it is generated: its sampling state, its text, and whether it has ended."""

from collections.abc import Callable

import numpy as np

from ..runtime import Device, DraftUse, Speculation
from .detokenizer import Detokenizer
from .logits_processors import LogitsProcessor, processors_for
from .output import Constraint, ConstraintError, Delta, OutputFormats, ReplyParser
from .params import SamplingParams
from .request import CacheUse, PromptLogprobs, Request, TokenOutput
from .sampler import Sample, SamplingState
from .stopping import Mark, StopChecker
from .tokenizer import Tokenizer

# Given a reply's settings and its prompt, this returns a processor that applies some of them in its
# own way, and the settings that are left for our sampler.
ExtraProcessor = Callable[[SamplingParams, np.ndarray], tuple[LogitsProcessor, SamplingParams]]


class Reply:
    """One of a request's choices. The scheduler keeps its ``cache_use`` up to date."""

    def __init__(
        self,
        request: Request,
        choice: int,
        sampling: SamplingState,
        detokenizer: Detokenizer | None,
        *,
        num_cached_tokens: int,
        prompt_logprobs: PromptLogprobs | None,
    ) -> None:
        self.request = request
        self.choice = choice
        self.sampling = sampling
        self.last_token = -1  # until the first has been appended
        self.cache_use = CacheUse()
        params = request.choices[choice]
        self.speculation = None
        if params.speculate:
            self.speculation = Speculation(params.max_new_tokens, params.eos_token_id)
        self._detokenizer = detokenizer
        self._stop_checker = StopChecker(params)
        self._parser = ReplyParser(request.output_format)
        self._num_cached_tokens = num_cached_tokens
        self._prompt_logprobs = prompt_logprobs

    @property
    def is_finished(self) -> bool:
        return self._stop_checker.finish_reason is not None

    def append(self, sample: Sample) -> TokenOutput:
        """Add the token that the sampler has chosen, and return what to tell the caller."""
        if sample.token is None:
            raise self._why_no_token()
        self.last_token = sample.token
        self._stop_checker.add_token(sample.token)
        delta = Delta()
        if self._detokenizer is not None:
            text = self._certain_text(sample.token, self._detokenizer)
            delta = self._parser.add(text, is_last=self.is_finished)
        finish_reason = self._stop_checker.finish_reason
        if finish_reason == "eos" and self._parser.has_calls:
            finish_reason = "tool_calls"
        return TokenOutput(
            request_id=self.request.id,
            choice=self.choice,
            token=sample.token,
            text=delta.content,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            finish_reason=finish_reason,
            logprobs=sample.logprobs,
            prompt_logprobs=self._prompt_logprobs,
            num_cached_tokens=self._num_cached_tokens,
            cache_use=self.cache_use,
            draft_use=DraftUse() if self.speculation is None else self.speculation.use,
        )

    def _certain_text(self, token: int, detokenizer: Detokenizer) -> str:
        """Return the text that a token has made certain, with marks for the parser's tokens."""
        text = detokenizer.add(token, is_last=self.is_finished)
        character = self.request.output_format.syntax.marks.of(token)
        mark = None
        if character is not None:
            mark = Mark(character, detokenizer.tokenizer.decode([token], special=True))
        return self._stop_checker.add_text(text, detokenizer.skipped_text(token), mark)

    def _why_no_token(self) -> ValueError:
        for processor in self.sampling.processors:
            if isinstance(processor, Constraint):
                return ConstraintError(processor.why_stuck())
        return ValueError("no token can be chosen: all are barred, or the logits are not finite")


class ReplyFactory:
    """Starts replies for one model."""

    def __init__(
        self,
        vocab_size: int,
        device: Device,
        tokenizer: Tokenizer | None,
        extra_processor: ExtraProcessor | None = None,
    ) -> None:
        """The sampler works on ``device``. Without a tokenizer, replies have ids but no text."""
        self.vocab_size = vocab_size
        self.device = device
        self.tokenizer = tokenizer
        self.extra_processor = extra_processor
        self.formats = OutputFormats(tokenizer, vocab_size)

    def check(self, params: SamplingParams) -> None:
        """Raise if this model cannot honour a reply's settings."""
        params.check_token_ids(self.vocab_size)
        if params.stop_strings and self.tokenizer is None:
            raise ValueError("stop_strings need a tokenizer, and this folder has none")

    def start(
        self,
        request: Request,
        choice: int,
        num_cached_tokens: int,
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> Reply:
        params = request.choices[choice]
        processors: list[LogitsProcessor] = []
        # A grammar comes first, since a later processor may keep only the likeliest tokens.
        if request.output_format.grammar is not None:
            matcher = self.formats.grammars.new_matcher(request.output_format.grammar)
            processors.append(Constraint(matcher, params.eos_token_id, self.device))
        extra = []
        if self.extra_processor is not None:
            processor, params = self.extra_processor(params, request.prompt)
            extra.append(processor)
        with self.device.plain_mode():
            processors += processors_for(params, request.prompt, self.vocab_size, self.device)
        detokenizer = None
        if self.tokenizer is not None:
            detokenizer = Detokenizer(self.tokenizer, request.preceding_tokens)
        return Reply(
            request,
            choice,
            SamplingState(params, processors + extra, request.num_logprobs),
            detokenizer,
            num_cached_tokens=num_cached_tokens,
            prompt_logprobs=prompt_logprobs,
        )
