"""The signature of a step graph, for the passes that build it and the back ends that call it.

    forward(*StepInputs, *layout.tensors) -> (logits [picks, vocabulary], {name: new state})

With recall's index, the results also have the features (``index_spec.py``) beside the new state.

A step takes some tokens of each row of a batch. A row's first ``count`` columns are real; the rest
are padding, which must change nothing.

The *embeddings step* is a second graph. After the state, it also takes those ``OptionalInputs``
that the model's ``OptionalIO`` gives a size.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from .state import StateTensor

T = TypeVar("T")
Dims = tuple[int | str, ...]  # a size that differs from step to step has a name


class StepInputs(NamedTuple, Generic[T]):
    """The inputs of every step, which are all int64."""

    tokens: T
    seen: T  # the tokens that each row has taken in, which decides its slots and evictions
    start: T  # the position of each row's first token, which is what the model and masks see
    count: T  # type: ignore[assignment]  # the real tokens of each row; may be 0
    pick: T  # `row * tokens + column` of each token whose logits are wanted


class OptionalInputs(NamedTuple, Generic[T]):
    """The further inputs of the embeddings step: embeddings, position offsets and encoder KV."""

    vectors: T  # [n, width], float: row i is the embedding of the token -1 - i
    offsets: T  # [batch * tokens, axes], int64: added to each token's rotary positions
    source: Sequence[T] = ()  # a bias [batch, S], then each site's keys and values [batch, H, S, D]

    def flat(self) -> list[T]:
        return [self.vectors, self.offsets, *self.source]


class OptionalIO(NamedTuple):
    """The sizes of the embeddings step's optional inputs and outputs; 0 for one that it lacks."""

    width: int = 0  # of an input embedding
    axes: int = 0  # of a multidimensional position, as in M-RoPE
    hidden: int = 0  # the last layer's output, which follows the logits in the same rows
    sources: tuple[tuple[int, int], ...] = ()  # (heads, width) of each site's keys, then values

    def source_dims(self) -> dict[str, Dims]:
        """Return the name and dimensions of each input in ``OptionalInputs.source``."""
        dims: dict[str, Dims] = {"source_bias": ("batch", "source")} if self.sources else {}
        for number, (heads, width) in enumerate(self.sources):
            name = f"source_{('keys', 'values')[number % 2]}_{number // 2}"
            dims[name] = "batch", heads, "source", width
        return dims


INPUT_DIMS = StepInputs[Dims](("batch", "tokens"), ("batch",), ("batch",), ("batch",), ("picks",))
LOGITS = "logits"
HIDDEN = "hidden"


def state_dims(tensor: StateTensor) -> Dims:
    """Return a state tensor's dimensions as a step takes it.

    The number of slots varies: while sequences are short, a step sees fewer than the budget.
    """
    if not tensor.has_slots:
        return "batch", *tensor.shape
    heads, slots, *rest = tensor.shape
    return "batch", heads, f"slots_{slots}", *rest


def output_name(state: str) -> str:
    return f"new_{state}"
