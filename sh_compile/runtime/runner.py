"""What the runtime asks of a back end: to run a model's step graph and its eviction graphs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from ..layout import OptionalInputs, OptionalIO, StepInputs
from .device import Array, Device


class State(dict[str, Array]):
    """A cache's tensors by name, each [batch, ...].

    No entry is ever replaced, so a runner may stay bound to one State. When shapes change, the
    cache makes a new one.
    """


class Job(NamedTuple):
    """One eviction: it frees a chunk of slots in one row of one group of KV heads, in place."""

    group: int  # its index in the layout
    first: bool  # whether this is the row's first eviction, at which no slot has been scored yet
    position: int  # of the row's next token
    held: int  # the number of first slots that are reserved, and must stay as they are
    arrays: Sequence[Array]  # the row's slice of each of the group's tensors


class StepOutput(NamedTuple):
    """What a step returns. The next step may overwrite it."""

    logits: Array  # [picks, vocabulary]
    features: Array | None = None  # [batch * tokens, ...], as ``layout/index_spec.py`` describes


class Runner(Protocol):
    """A back end, like vLLM's model runner. It updates a cache's state in place."""

    longest_step: int  # the most tokens that a row may take in one step
    holds_slots: bool  # whether its evictions heed `Job.held`; those of old exports do not
    first_tokens: int  # prompt tokens that it will still run uncompiled, to answer sooner
    is_sharded: bool  # whether other ranks take each step with it
    optional_io: OptionalIO

    @property
    def device(self) -> Device: ...

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> StepOutput:
        """Run the model on some token ids of each row, for the logits at ``inputs.pick``."""

    def embeddings_step(
        self, inputs: StepInputs[np.ndarray], state: State, extras: OptionalInputs[Array]
    ) -> StepOutput:
        """Run a step that also takes input embeddings, position offsets or an encoder's keys.

        Each row of the logits holds a token's logits, followed by its last hidden state.
        """

    def can_verify_drafts(self, rows: int, with_extras: bool) -> bool:
        """Whether a step of a few tokens a row runs as a decode step does, and compiles nothing.

        ``with_extras`` asks this of the embeddings step.
        """

    def evict(self, jobs: Sequence[Job]) -> None:
        """Run evictions, which are independent of each other."""

    def running(self) -> AbstractContextManager[object]:
        """Return a context to enter around a call's steps and the CPU's work between them."""
