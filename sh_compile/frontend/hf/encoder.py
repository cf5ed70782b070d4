"""An encoder-decoder of transformers. Its encoder stays the model's own module."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ...ops.sources import EXAMPLE_SOURCE
from ...runtime import Source
from ..decoder import shadow

EXAMPLE_TOKENS = 3


def example_source(model: Any, rows: int, tokens: int) -> Tensor:
    width, seeded = model.get_encoder().config.hidden_size, torch.Generator().manual_seed(tokens)
    return torch.randn(rows, tokens, width, generator=seeded).to(model.device, model.dtype)


def add_example_source(model: Any) -> None:
    model.register_buffer(EXAMPLE_SOURCE, example_source(model, 1, EXAMPLE_TOKENS))


def call_decoder(model: Any, tokens: Tensor, encoded: Tensor | None = None, **keywords: Any) -> Any:
    """By default on the example source."""
    if encoded is None:
        encoded = getattr(model, EXAMPLE_SOURCE).expand(tokens.shape[0], -1, -1)
    return model(
        encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
        decoder_input_ids=tokens,
        decoder_attention_mask=torch.ones_like(tokens),
        **{"use_cache": False, "return_dict": True} | keywords,
    )


class Encoder:
    def __init__(self, model: Any) -> None:
        self.model: Any = shadow(model)
        self.lock = threading.Lock()

    @torch.no_grad()
    def sources(self, encoded: Tensor, mask: Tensor | None) -> list[Source]:
        """One step of the model's own decoder makes the keys, and shows which of them it hides."""
        given: dict[str, Any] = {}
        start = torch.ones(len(encoded), 1, dtype=torch.int64, device=encoded.device)
        with (
            self.lock,
            self.model.get_decoder().register_forward_pre_hook(
                lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
            ),
        ):
            output = call_decoder(self.model, start, encoded, attention_mask=mask, use_cache=True)
        cache = next(x for x in output.values() if isinstance(x, EncoderDecoderCache))
        arrays = [
            x for layer in cache.cross_attention_cache.layers for x in (layer.keys, layer.values)
        ]
        if (shown := given.get("encoder_attention_mask")) is None:
            shown = torch.ones_like(arrays[0][:, 0, :, 0])
        if shown.shape != arrays[0][:, 0, :, 0].shape or not shown.bool().any(1).all():
            raise ValueError("attention_mask must be [batch, tokens], and show a token of each row")
        return [Source([x[row][:, own] for x in arrays]) for row, own in enumerate(shown.bool())]
