"""Brings ids, ``inputs_embeds``, images and audio to the one form that the engine takes.

That form is a matrix of integers: token ids, and a content hash for each token that comes as an
embedding. A model's own vision or audio encoder makes the embeddings of images and audio. An
*engine* runs the compiled model on a cache of fixed size.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..frontend.hf.multimodal import MultimodalEncoder
from ..ops.attention import precise
from ..runtime import NO_EMBEDDINGS, Engine, InputEmbeddings
from .inputs import check_tokens
from .refusals import refuse_keywords


class ProcessedInputs(NamedTuple):
    """A call's inputs, in the form that the engine takes."""

    tokens: Tensor  # [batch, T] on the CPU: ids and content hashes
    mask: Tensor  # [batch, T or more]
    embeddings: InputEmbeddings  # what the content hashes stand for


@dataclass(frozen=True)
class InputProcessor:
    """Checks a call's inputs, and runs the vision or audio encoder if the model has one."""

    engine: Engine
    multimodal: MultimodalEncoder | None

    def pop_media(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove the keywords that are for the vision or audio encoder. Return those not None."""
        if self.multimodal is None:
            return {}
        media = {
            name: keywords.pop(name) for name in list(keywords) if name in self.multimodal.inputs
        }
        return {name: value for name, value in media.items() if value is not None}

    def process(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        *,
        inputs_embeds: Tensor | None,
        keywords: dict[str, Any],
        rope_offsets: list[int] | None = None,
    ) -> ProcessedInputs:
        """Check a call's tokens, in whichever form they come. Unknown ``keywords`` are refused.

        ``rope_offsets`` has the rotary offset that each row's earlier tokens have left, if any.
        """
        keywords = dict(keywords)
        media = self.pop_media(keywords)
        refuse_keywords(keywords)
        earlier_offsets = np.array(rope_offsets or [0])[:, None, None]
        if inputs_embeds is not None:
            if media or input_ids is not None:
                ignored = next(iter(media), "input_ids")
                raise ValueError(f"{ignored} would be ignored beside inputs_embeds: give only one")
            return self._from_embeddings(inputs_embeds, attention_mask, earlier_offsets)
        tokens, mask = check_tokens(input_ids, attention_mask, self.engine.bounds.vocab_size)
        if media:
            return self._from_media(tokens, mask, media, earlier_offsets)
        return ProcessedInputs(tokens, mask, NO_EMBEDDINGS)

    def _from_embeddings(
        self, embeddings: object, mask: object, earlier_offsets: np.ndarray
    ) -> ProcessedInputs:
        self._check_takes_embeddings("inputs_embeds")
        optional_io = self.engine.runner.optional_io
        if (
            not isinstance(embeddings, Tensor)
            or embeddings.shape[2:] != (optional_io.width,)
            or not embeddings.is_floating_point()
        ):
            raise ValueError(
                f"inputs_embeds must be a float tensor [batch, tokens, {optional_io.width}]"
            )
        placeholders = torch.zeros(embeddings.shape[:2], dtype=torch.int64, device="cpu")
        tokens, mask = check_tokens(placeholders, mask, vocab_size=1)
        offsets = np.zeros((*tokens.shape, optional_io.axes), np.int64) + earlier_offsets
        everywhere = torch.ones_like(tokens, dtype=torch.bool)
        return _with_hashes(tokens, mask, embeddings, offsets=offsets, is_hashed=everywhere)

    def _from_media(
        self, tokens: Tensor, mask: Tensor, media: dict[str, Any], earlier_offsets: np.ndarray
    ) -> ProcessedInputs:
        """Some of the checked ``tokens`` are placeholders for what the encoder makes of media."""
        assert self.multimodal is not None
        features = [
            name for name, x in media.items() if torch.is_tensor(x) and x.is_floating_point()
        ]
        if features:
            self._check_takes_embeddings(features[0])
        is_real = mask[:, -tokens.shape[1] :]
        embeddings, is_text, positions = self.multimodal(tokens, is_real, media)
        is_text = is_text.cpu()
        if features and is_text[is_real].all():
            raise ValueError(f"{features[0]} would be ignored: input_ids has no tokens for it")

        # How far the model has moved each token's position, on each axis: [batch, T, axes].
        axes = self.engine.runner.optional_io.axes
        counted = is_real.cumsum(1) - 1
        positions = counted[None] if positions is None else positions.cpu()[-max(axes, 1) :]
        moved = ((positions - counted) * is_real).permute(1, 2, 0)
        if moved.any() and moved.shape[2] != axes:
            raise ValueError(f"{', '.join(media)} is not supported: the model moves its positions")
        moved = moved.expand(-1, -1, max(axes, 1))

        # An id takes the offset of the token before it. A text token that has another offset must
        # therefore go in as an embedding too.
        # Padding by (1, -1) shifts the tokens' axis right by one.
        inherited = pad(moved.amax(2, keepdim=True), (0, 0, 1, -1))
        follows_padding = ~pad(is_real, (1, -1), value=True) & (counted > 0)
        has_own_offset = (moved != inherited).any(2) | (follows_padding & bool(moved.any()))
        offsets = moved[..., :axes].numpy() + earlier_offsets
        is_hashed = ~is_text | has_own_offset
        return _with_hashes(tokens, mask, embeddings, offsets=offsets, is_hashed=is_hashed)

    def _check_takes_embeddings(self, argument: str) -> None:
        if not self.engine.runner.optional_io.width:
            raise ValueError(
                f"{argument} is not supported: it needs a transformers model that uses its ids "
                "only to embed them"
            )


def _with_hashes(
    tokens: Tensor, mask: Tensor, embeddings: Tensor, *, offsets: np.ndarray, is_hashed: Tensor
) -> ProcessedInputs:
    """Replace the real tokens at ``is_hashed`` by the content hashes of their embeddings."""
    tokens = tokens.clone()
    table = InputEmbeddings()
    values = embeddings.detach().to("cpu", precise(embeddings.dtype), copy=True).numpy()
    for row, column in (is_hashed & mask[:, -tokens.shape[1] :]).nonzero().tolist():
        tokens[row, column] = table.add(values[row, column], offsets[row, column])
    return ProcessedInputs(tokens, mask, table)
