"""``inputs_embeds`` and pictures, as the runtime takes them: names in place of ids."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..frontend.hf.multimodal import MultimodalEncoder
from ..ops.attention import precise
from ..runtime import Engine, InputEmbeddings
from .inputs import check_tokens


class Named(NamedTuple):
    tokens: Tensor  # [B, T]: ids, and the names of vectors
    mask: Tensor  # [B, T or more]
    vectors: InputEmbeddings


def name_embeddings(engine: Engine, embeddings: object, mask: object, offsets: list[int]) -> Named:
    """``offsets`` are those of the rows so far."""
    _check_takes_vectors(engine, "inputs_embeds")
    optional_io = engine.runner.optional_io
    shape = list(embeddings.shape) if isinstance(embeddings, Tensor) else []
    if (
        not isinstance(embeddings, Tensor)
        or shape[2:] != [optional_io.width]
        or not embeddings.is_floating_point()
    ):
        raise ValueError(
            f"inputs_embeds must be a float tensor [batch, tokens, {optional_io.width}]"
        )
    tokens, mask = check_tokens(torch.zeros(shape[:2], dtype=torch.int64), mask, 1)
    each = (
        np.zeros((*shape[:2], optional_io.axes), np.int64) + np.array(offsets or [0])[:, None, None]
    )
    return _named(tokens, mask, embeddings, each, torch.ones_like(tokens, dtype=torch.bool))


def name_images(
    engine: Engine,
    multimodal: MultimodalEncoder,
    tokens: Tensor,
    mask: Tensor,
    inputs: dict[str, Any],
    offsets: list[int],
) -> Named:
    """For checked ids, of which some stand for what the towers make of ``inputs``."""
    images = [name for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()]
    if images:
        _check_takes_vectors(engine, images[0])
    axes = engine.runner.optional_io.axes
    shown = mask[:, -tokens.shape[1] :]
    vectors, is_own, positions = multimodal(tokens, shown, inputs)
    if images and is_own.cpu()[shown].all():
        raise ValueError(f"{images[0]} would be ignored: input_ids has no tokens for it")
    counted = shown.cumsum(1) - 1
    moved = (counted[None] if positions is None else positions.cpu()[-max(axes, 1) :]) - counted
    moved = (moved * shown).permute(1, 2, 0)
    if moved.any() and moved.shape[2] != axes:
        raise ValueError(f"{', '.join(inputs)} is not supported: the model moves its positions")
    moved = moved.expand(-1, -1, max(axes, 1))
    # An id takes the offset of the token before it, so a token that has another needs a name.
    before = torch.nn.functional.pad(moved.amax(2, keepdim=True), (0, 0, 1, -1))
    after_padding = ~torch.nn.functional.pad(shown, (1, -1), value=True) & (counted > 0)
    is_named = ~is_own.cpu() | (moved != before).any(2) | (after_padding & bool(moved.any()))
    each = moved[..., :axes].numpy() + np.array(offsets or [0])[:, None, None]
    return _named(tokens, mask, vectors, each, is_named)


def _check_takes_vectors(engine: Engine, name: str) -> None:
    if engine.layout.recall is not None:
        raise ValueError(
            f"{name} cannot be used with recall=True: recall and crop read a text again from its "
            "ids, and these tokens have none. Transform without recall."
        )
    if not engine.runner.optional_io.width:
        raise ValueError(
            f"{name} is not supported: it needs a transformers model that uses its ids only to "
            "embed them"
        )


def _named(
    tokens: Tensor, mask: Tensor, vectors: Tensor, offsets: np.ndarray, is_named: Tensor
) -> Named:
    tokens = tokens.clone()
    named = InputEmbeddings()
    values = vectors.detach().to("cpu", precise(vectors.dtype), copy=True).numpy()
    for row, column in (is_named & mask[:, -tokens.shape[1] :]).nonzero().tolist():
        tokens[row, column] = named.add(values[row, column], offsets[row, column])
    return Named(tokens, mask, named)
