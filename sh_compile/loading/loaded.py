"""A model that is ready to generate text, whatever it was opened from."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..generation import ExtraProcessor, ReplyFactory, SamplingParams, Tokenizer
from ..report import Report
from ..runtime import Engine


class TokenizerNeed(Enum):
    """What a caller needs of a model's tokenizer. That is checked before the weights are loaded."""

    OPTIONAL = auto()
    TEXT = auto()
    CHAT = auto()

    def check(self, tokenizer: Tokenizer | None) -> None:
        if self is TokenizerNeed.CHAT and (tokenizer is None or tokenizer.template is None):
            raise ValueError("a chat needs a chat template, and this model's tokenizer has none")


@dataclass(frozen=True)
class LoadedModel:
    """An engine, with the tokenizer and the default sampling settings that go with it."""

    engine: Engine
    report: Report
    tokenizer: Tokenizer | None
    generation_config: Mapping[str, Any]  # as in `generation_config.json`
    # For what that config turns on beyond our own sampling settings: a processor that applies most
    # of it, and the names of what none can apply, such as beam search.
    extra_processor: ExtraProcessor | None = None
    unapplied_settings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_is_decoder(self.engine)

    def default_params(self, fallbacks: Mapping[str, Any] | None = None) -> SamplingParams:
        """Return the generation config's settings, and ``fallbacks`` for those that it lacks.

        A reply also ends at the tokenizer's end-of-sequence token, which many configs leave out.
        """
        params = SamplingParams.from_config({**(fallbacks or {}), **self.generation_config})
        eos = None if self.tokenizer is None else self.tokenizer.eos_token_id
        if eos is None or eos in params.eos_token_id:
            return params
        return params.updated({"eos_token_id": [*params.eos_token_id, eos]})

    @functools.cached_property
    def reply_factory(self) -> ReplyFactory:
        """It keeps what it has learned of the template, and the grammars that it has compiled."""
        return ReplyFactory(
            vocab_size=self.engine.bounds.vocab_size,
            device=self.engine.device.for_sampling(),
            tokenizer=self.tokenizer,
            extra_processor=self.extra_processor,
        )


def check_is_decoder(engine: Engine) -> None:
    """Raise for an encoder-decoder, which the request loop cannot run."""
    if engine.runner.optional_io.sources:
        raise ValueError(
            "this is an encoder-decoder: open it with sh_compile.load, and call its generate"
        )
