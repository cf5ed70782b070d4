"""Tokens that come as vectors, as those of a picture do.

Each gets a *name*, a number past every id that follows from its content. So the rest of the runtime
sees only integers, and a row's hash tells one picture from another.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..layout import OptionalInputs, OptionalIO, StepInputs
from .row import Row

FIRST_NAME = 2**62


@dataclass
class InputEmbeddings:
    """Those of one call, by name. Each has its offsets, one for each axis of its position."""

    named: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    wants_hidden: bool = False

    def add(self, vector: np.ndarray, offsets: np.ndarray) -> int:
        digest = hashlib.blake2b(vector.tobytes() + offsets.tobytes(), digest_size=7).digest()
        self.named[name := FIRST_NAME + int.from_bytes(digest)] = vector, offsets
        return name

    def need_embeddings_step(self, tokens: np.ndarray, rows: Sequence[Row]) -> bool:
        has_names = bool(self.named) and tokens.max() >= FIRST_NAME
        return self.wants_hidden or has_names or any(row.offset or row.source for row in rows)

    def for_step(
        self, inputs: StepInputs[np.ndarray], rows: Sequence[Row], optional_io: OptionalIO
    ) -> tuple[StepInputs[np.ndarray], OptionalInputs[np.ndarray], list[int]]:
        """A wide step's inputs, and each row's offset after it. Ids take that of the last name."""
        tokens = inputs.tokens.copy()
        after = [row.offset for row in rows]
        offsets = np.empty((*tokens.shape, optional_io.axes), np.int64)
        offsets[...] = np.array(after)[:, None, None]
        vectors = [
            np.zeros(optional_io.width, np.float32)
        ] * 2  # a compiler takes a size of 1 as fixed
        for row, column in np.argwhere(tokens >= FIRST_NAME):
            vector, own = self.named[int(tokens[row, column])]
            tokens[row, column] = -1 - len(vectors)
            vectors.append(vector)
            if optional_io.axes:
                offsets[row, column:] = after[row] = int(own.max())
                offsets[row, column] = own
        extras = OptionalInputs[np.ndarray](
            np.stack(vectors), offsets.reshape(tokens.size, optional_io.axes)
        )
        return inputs._replace(tokens=tokens), extras, after


NO_EMBEDDINGS = InputEmbeddings()
