"""Tokens that come as embeddings and have no id: ``inputs_embeds``, and an image's patches.

Each is replaced by a *content hash*, an integer above every id. So the rest of the runtime handles
only integers, and a sequence's own hash tells one image from another.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..layout import OptionalInputs, OptionalIO, StepInputs
from .tokens import FIRST_CONTENT_HASH


class EmbeddedToken(NamedTuple):
    embedding: np.ndarray  # [width]
    rope_offsets: np.ndarray  # [axes], added to each axis of its rotary position


class EmbeddingsStep(NamedTuple):
    """The arguments of ``Runner.embeddings_step``, and each row's rotary offset after it."""

    inputs: StepInputs[np.ndarray]
    optional_inputs: OptionalInputs[np.ndarray]
    rope_offsets: list[int]


@dataclass
class InputEmbeddings:
    """The embeddings that one call was given, by their content hashes."""

    by_hash: dict[int, EmbeddedToken] = field(default_factory=dict)

    def add(self, embedding: np.ndarray, rope_offsets: np.ndarray) -> int:
        """Keep an embedding, and return the content hash that stands for it among the tokens."""
        content = embedding.tobytes() + rope_offsets.tobytes()
        digest = hashlib.blake2b(content, digest_size=7).digest()
        content_hash = FIRST_CONTENT_HASH + int.from_bytes(digest)
        self.by_hash[content_hash] = EmbeddedToken(embedding, rope_offsets)
        return content_hash

    def occur_in(self, tokens: np.ndarray) -> bool:
        return bool(self.by_hash) and tokens.max() >= FIRST_CONTENT_HASH

    def for_step(
        self, inputs: StepInputs[np.ndarray], rope_offsets: list[int], optional_io: OptionalIO
    ) -> EmbeddingsStep:
        """Replace the content hashes among a step's tokens by indices into a table of embeddings.

        ``rope_offsets`` has each row's offset before the step. A token with an id takes the largest
        offset of the last embedding before it, as text does after an image in Qwen2-VL.
        """
        tokens = inputs.tokens.copy()
        offsets_after = list(rope_offsets)
        offsets = np.empty((*tokens.shape, optional_io.axes), np.int64)
        offsets[...] = np.array(rope_offsets)[:, None, None]
        # The table starts with two spare rows, since a compiler takes a size of 1 for a constant.
        table = [np.zeros(optional_io.width, np.float32)] * 2
        for row, column in np.argwhere(tokens >= FIRST_CONTENT_HASH):
            token = self.by_hash[int(tokens[row, column])]
            tokens[row, column] = -1 - len(table)  # the graph embeds the token -1 - i as row i
            table.append(token.embedding)
            if optional_io.axes:
                offsets_after[row] = int(token.rope_offsets.max())
                offsets[row, column] = token.rope_offsets
                offsets[row, column + 1 :] = offsets_after[row]
        optional_inputs = OptionalInputs[np.ndarray](
            np.stack(table), offsets.reshape(tokens.size, optional_io.axes)
        )
        return EmbeddingsStep(inputs._replace(tokens=tokens), optional_inputs, offsets_after)


NO_EMBEDDINGS = InputEmbeddings()
