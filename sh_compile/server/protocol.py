"""The bodies that clients send. A field that is neither here nor harmless is refused by name.

Every list and dictionary stops at its first fault, so that a long one cannot make many errors.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    StrictInt,
    ValidationInfo,
    model_validator,
)

from ..generation import Message
from ..generation.params import Probability

MAX_CHOICES = 128
LONGEST_LIST_IN_SCHEMA = 2**12

# The long lists of ids that `body.py` has taken out, each by the number that it has left instead.
IdArrays = dict[int, np.ndarray]

JsonObject = dict[str, Any]  # `ChatOptions` checks what is in it
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
LogitBias = Annotated[
    dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
    GetPydanticSchema(lambda kind, handler: handler(kind) | {"fail_fast": True}),
]


class StrictModel(BaseModel):
    """A JSON object in which null means the default, and an unknown field is an error."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    ignored_fields: ClassVar[tuple[str, ...]] = ()  # they change no reply
    neutral_values: ClassVar[dict[str, list[Any]]] = {}  # of unsupported fields; they change none

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless_fields(cls, given: Any) -> Any:
        """Also drop all unknown fields but the first, which is enough for an error."""
        if not isinstance(given, dict):
            return given
        kept = {}
        has_unknown = False
        known = cls.model_fields
        for name, value in given.items():
            if value is None or name in cls.ignored_fields:
                continue
            if name in known:
                kept[name] = value
            elif not has_unknown and value not in cls.neutral_values.get(name, ()):
                kept[name] = value
                has_unknown = True
        return kept


class StreamOptions(StrictModel):
    ignored_fields = "include_obfuscation", "continuous_usage_stats"

    include_usage: bool = False


class BaseRequest(StrictModel):
    """The fields that chats and completions share."""

    ignored_fields: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    neutral_values: ClassVar = {
        "functions": [[]],
        "suffix": [""],
        "function_call": ["none", "auto"],
        "best_of": [1],
        "modalities": [["text"]],
    }

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16, fail_fast=True)] = []
    ignore_eos: bool = False

    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: LogitBias | None = None
    response_format: JsonObject | None = None


class CompletionRequest(BaseRequest):
    """The body of ``/v1/completions``."""

    ignored_fields = *BaseRequest.ignored_fields, "parallel_tool_calls"
    neutral_values: ClassVar = BaseRequest.neutral_values | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
    }

    prompt: (
        str
        | Annotated[list[str], Field(fail_fast=True)]
        | TokenIds
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    max_tokens: NonNegativeInt | None = 16
    echo: bool = False
    logprobs: NumLogprobs | None = None

    _id_arrays: IdArrays = PrivateAttr({})

    @model_validator(mode="after")
    def _keep_id_arrays(self, info: ValidationInfo) -> Self:
        self._id_arrays = info.context or {}
        self.response_format = _with_lists_put_back(self.response_format, self._id_arrays)
        return self

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        return self

    def prompts(self) -> list[str | list[int] | np.ndarray]:
        """List the prompts, with their long lists of ids put back."""
        given: Any = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return [
            self._id_arrays.get(prompt[0], prompt) if prompt else prompt
            for prompt in (given if is_batch else [given])
        ]


def _with_lists_put_back(value: Any, arrays: IdArrays) -> Any:
    """Restore the long lists of numbers in a schema, which ``body.py`` has taken for token ids."""
    if isinstance(value, dict):
        return {key: _with_lists_put_back(item, arrays) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if len(value) == 1 and isinstance(value[0], int) and value[0] in arrays:
        if len(arrays[value[0]]) > LONGEST_LIST_IN_SCHEMA:
            raise ValueError("response_format has too long a list of numbers")
        return arrays[value[0]].tolist()
    return [_with_lists_put_back(item, arrays) for item in value]


class TextPart(StrictModel):
    ignored_fields = ("prompt_cache_breakpoint",)

    type: Literal["text"]
    text: str


class CalledFunction(StrictModel):
    ignored_fields = ("parsed_arguments",)  # OpenAI's client adds it to the replies that it parses

    name: str
    arguments: str | JsonObject = ""


class EarlierToolCall(StrictModel):
    """A call in an assistant's message."""

    ignored_fields = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(StrictModel):
    """One message of a chat. Only an assistant's may go without content."""

    ignored_fields = "annotations", "parsed"

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[EarlierToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError(f"a {self.role} message cannot have tool_calls")
        return self

    def for_template(self) -> Message:
        message = {name: value for name, value in self if value is not None}
        if self.role == "developer":
            message["role"] = "system"
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if not isinstance(self.content, str):
            message["content"] = "\n".join(part.text for part in self.content or [])
        return message


class ChatRequest(BaseRequest):
    """The body of ``/v1/chat/completions``."""

    neutral_values: ClassVar = BaseRequest.neutral_values | {"echo": [False]}

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    tools: Annotated[list[JsonObject], Field(fail_fast=True)] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
