"""How one row's reply is chosen and where it ends, under transformers' names."""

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
SAMPLING = "temperature", "top_k", "top_p", "min_p"  # to give one of these is to ask for sampling
# Fields of transformers' GenerationConfig that change no token,
IGNORED = (
    "_from_model_config", "transformers_version", "bos_token_id", "pad_token_id", "max_length",
    "decoder_start_token_id", "use_cache", "cache_implementation", "cache_config",
    "return_dict_in_generate", "output_scores", "output_logits",
)  # fmt: skip
# and those that change none at 1. Any other changes none if it is zero or empty.
FACTORS = (
    "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty",
    "encoder_repetition_penalty", "guidance_scale",
)  # fmt: skip

Listed = BeforeValidator(lambda x: [] if x is None else [x] if isinstance(x, str | int) else x)
Share = Annotated[float, Field(ge=0, le=1)]
TokenIds = Annotated[tuple[NonNegativeInt, ...], Listed]


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: PositiveInt = 128
    min_new_tokens: NonNegativeInt = 0
    eos_token_id: TokenIds = ()
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed] = ()

    logit_bias: dict[NonNegativeInt, float] = {}
    repetition_penalty: PositiveFloat = 1  # on the tokens of the prompt and the reply
    presence_penalty: float = 0  # these two on those of the reply alone
    frequency_penalty: float = 0
    suppress_tokens: TokenIds = ()

    do_sample: bool = False
    temperature: NonNegativeFloat = 1
    top_k: NonNegativeInt = 50  # 0 for all
    top_p: Share = 1
    min_p: Share = 0
    seed: int | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """What a ``generation_config.json`` says of them."""
        known = {k: v for k, v in config.items() if k in cls.model_fields and v is not None}
        return cls().but({"do_sample": False} | known)

    def but(self, given: Mapping[str, Any]) -> Self:
        """With some changed. None empties a list, and otherwise changes nothing."""
        if unknown := sorted(set(given) - set(fields := type(self).model_fields)):
            raise ValueError(f"unknown setting {unknown[0]!r}: there are {', '.join(fields)}")
        listed = (name for name, field in fields.items() if Listed in field.metadata)
        changed = {name: () for name in listed if name in given}
        changed |= {name: value for name, value in given.items() if value is not None}
        asks_to_sample = {"do_sample": True} if changed.keys() & SAMPLING else {}
        try:
            return self.model_validate(dict(self) | asks_to_sample | changed)
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{first['loc'][0]}={first['input']!r}: {first['msg']}") from None

    @property
    def is_greedy(self) -> bool:
        return not (self.do_sample and self.temperature)


def unknown_defaults(config: Mapping[str, Any]) -> list[str]:
    """The fields of a ``generation_config.json`` that only transformers can honour."""

    def is_off(name: str) -> bool:
        if name.endswith("_id") or config[name] is None:
            return config[name] is None
        return config[name] == 1 if name in FACTORS else not config[name]

    return [
        n for n in config if n not in (*SamplingParams.model_fields, *IGNORED) and not is_off(n)
    ]
