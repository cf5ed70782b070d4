"""What clients send. A field that is neither here nor harmless is refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StrictInt, model_validator

from ..generation import Message as TemplateMessage
from ..generation.params import Probability

MOST_CHOICES = 128

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class _Closed(BaseModel):
    # To measure a string, pydantic must encode it, and so refuses half a surrogate pair.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_max_length=2**31)

    ignored: ClassVar[tuple[str, ...]] = ()  # fields that change no answer,
    neutral: ClassVar[dict[str, list[Any]]] = {}  # and those that change none with these values

    @model_validator(mode="before")
    @classmethod
    def _without_the_harmless(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        heeded = ((name, value) for name, value in given.items() if name not in cls.ignored)
        return {name: x for name, x in heeded if x not in (None, *cls.neutral.get(name, ()))}


class StreamOptions(_Closed):
    ignored = "include_obfuscation", "continuous_usage_stats"

    include_usage: bool = False


class BaseRequest(_Closed):
    ignored = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    neutral: ClassVar = {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "suffix": [""],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "best_of": [1],
        "modalities": [["text"]],
        "echo": [False],
    }

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    ignore_eos: bool = False

    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None


class CompletionRequest(BaseRequest):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: PositiveInt | None = 16
    logprobs: Alternatives | None = None


class TextPart(_Closed):
    type: Literal["text"]
    text: str


class Message(_Closed):
    ignored = ("annotations",)
    neutral: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str

    def for_template(self) -> TemplateMessage:
        text = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text if isinstance(text, str) else "\n".join(part.text for part in text),
        }


class ChatRequest(BaseRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
