"""How a reply's tokens are sampled and where it ends, under transformers' names."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

GENERATION_CONFIG = "generation_config.json"
# A setting of our own in it: the reason, if to generate from the model's logits would be wrong.
NO_GENERATION = "why_no_generation"
# To give one of these is to ask for sampling.
SAMPLING_FIELDS = "temperature", "top_k", "top_p", "min_p"
# For these, None means an empty list. For all others it means no change.
LIST_FIELDS = "eos_token_id", "stop_strings", "suppress_tokens"

# The fields of transformers' GenerationConfig that change no token.
IGNORED_FIELDS = (
    "_from_model_config", "transformers_version", "bos_token_id", "pad_token_id", "max_length",
    "decoder_start_token_id", "use_cache", "cache_implementation", "cache_config", "max_cache_len",
    "return_dict_in_generate", "output_scores", "output_logits", "disable_compile",
    "compile_config", "prefill_chunk_size", "low_memory", "continuous_batching_config",
    "prompt_lookup_num_tokens", "max_matching_ngram_size",
    NO_GENERATION,  # which `SamplingParams.from_config` refuses, with its own reason
)  # fmt: skip
# Those that change none at 1. Any other field changes none if it is zero or empty.
FACTOR_FIELDS = (
    "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty",
    "encoder_repetition_penalty", "guidance_scale",
)  # fmt: skip


def _as_list(value: object) -> object:
    """Let a list be given as its only element, or as None if it is empty."""
    if value is None:
        return []
    return [value] if isinstance(value, str | int) else value


Probability = Annotated[float, Field(ge=0, le=1)]
TokenList = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_as_list)]
StopString = Annotated[str, Field(min_length=1)]


class SamplingParams(BaseModel):
    """The settings of one reply. ``docs/session.md`` describes each."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: PositiveInt = 128
    min_new_tokens: NonNegativeInt = 0
    eos_token_id: TokenList = ()
    stop_strings: Annotated[tuple[StopString, ...], BeforeValidator(_as_list)] = ()

    logit_bias: dict[NonNegativeInt, float] = {}
    repetition_penalty: PositiveFloat = 1  # on the tokens of the prompt and the reply
    presence_penalty: float = 0  # these two on those of the reply alone
    frequency_penalty: float = 0
    suppress_tokens: TokenList = ()

    do_sample: bool = False
    temperature: NonNegativeFloat = 1
    top_k: NonNegativeInt = 50  # 0 for all
    top_p: Probability = 1
    min_p: Probability = 0
    seed: int | None = None

    speculate: bool = True  # verify drafts from the text, which changes only the speed

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Take the settings of a ``generation_config.json``. Only ``do_sample`` makes it sample."""
        if reason := config.get(NO_GENERATION):
            raise ValueError(reason)
        known = {name: config[name] for name in cls.model_fields if config.get(name) is not None}
        return cls().updated({"do_sample": False} | known)

    def updated(self, given: Mapping[str, Any]) -> Self:
        """Return a checked copy with some settings changed, as a user gives them."""
        fields = type(self).model_fields
        unknown = sorted(set(given) - set(fields))
        if unknown:
            raise ValueError(f"unknown setting {unknown[0]!r}: there are {', '.join(fields)}")
        changes = {
            name: value for name, value in given.items() if value is not None or name in LIST_FIELDS
        }
        if changes.keys() & SAMPLING_FIELDS:
            changes.setdefault("do_sample", True)
        try:
            return self.model_validate(dict(self) | changes)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{first['loc'][0]}={first['input']!r}: {first['msg']}") from None

    def check_token_ids(self, vocab_size: int) -> None:
        """Raise if a setting names a token that the model does not have."""
        for name in ("logit_bias", "suppress_tokens"):
            largest = max(getattr(self, name), default=0)
            if largest >= vocab_size:
                raise ValueError(
                    f"{name}: token id {largest} is outside the vocabulary (0 to {vocab_size - 1})"
                )

    @property
    def is_greedy(self) -> bool:
        return not self.do_sample or self.temperature == 0


def unknown_defaults(config: Mapping[str, Any]) -> list[str]:
    """List what a ``generation_config.json`` turns on that ``SamplingParams`` does not have."""
    return [
        name
        for name, value in config.items()
        if name not in SamplingParams.model_fields
        and name not in IGNORED_FIELDS
        and _is_turned_on(name, value)
    ]


def _is_turned_on(name: str, value: object) -> bool:
    if value is None:
        return False
    if name.endswith("_id"):  # 0 is a token like any other
        return True
    return value != 1 if name in FACTOR_FIELDS else bool(value)
