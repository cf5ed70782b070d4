"""An encoder-decoder of transformers. Its encoder stays the model's own module.

The decoder is captured on an example of the encoder's output, called the *source*. At run time it
is given the *encoder KV* instead: the keys and values that each cross-attention makes of that
output.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ...ops.cross_attention import EXAMPLE_SOURCE
from ...runtime import EncoderKV
from . import examples
from .encoder import Encoder, Inputs

EXAMPLE_TOKENS = 3  # in the source; few, because the passes read the scores for each one


@dataclass
class _Encoded(BaseModelOutput):
    router_logits: None = None  # which a mixture of experts passes on


def example_source(model: Any, rows: int, tokens: int) -> Tensor:
    """Return a random tensor shaped like the encoder's output."""
    config = examples.encoder_config(model)
    width = getattr(config, "text_config", config).hidden_size
    seeded = torch.Generator().manual_seed(tokens)
    return torch.randn(rows, tokens, width, generator=seeded).to(model.device, model.dtype)


def add_example_source(model: Any) -> None:
    """Store an example source in the model, as a buffer that the passes know by its name."""
    model.register_buffer(EXAMPLE_SOURCE, example_source(model, 1, EXAMPLE_TOKENS))


def call_decoder(model: Any, tokens: Tensor, encoded: Tensor | None = None, **keywords: Any) -> Any:
    """Run the model's decoder on an encoder's output, by default on the stored example."""
    if encoded is None:
        encoded = getattr(model, EXAMPLE_SOURCE).expand(tokens.shape[0], -1, -1)
    return model(
        encoder_outputs=_Encoded(encoded),
        decoder_input_ids=tokens,
        decoder_attention_mask=torch.ones_like(tokens),
        **{"use_cache": False, "return_dict": True} | keywords,
    )


class _Sources(nn.Module):
    """Computes the encoder KV, by one step of the model's decoder with transformers' cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, encoded: Tensor, attention_mask: Tensor | None = None) -> list[Tensor]:
        """Return a mask [B, S] of the source's real tokens, then each layer's keys and values."""
        given: dict[str, Any] = {}
        start = torch.ones(encoded.shape[0], 1, dtype=torch.int64, device=encoded.device)
        with self.model.get_decoder().register_forward_pre_hook(
            lambda _, args, kwargs: given.update(kwargs), with_kwargs=True
        ):
            keywords = {"attention_mask": attention_mask, "use_cache": True}
            output = call_decoder(self.model, start, encoded, **keywords)
        cache = next(x for x in output.values() if isinstance(x, EncoderDecoderCache))
        layers = cache.cross_attention_cache.layers
        arrays = [x.contiguous() for layer in layers for x in (layer.keys, layer.values)]
        shown = given.get("encoder_attention_mask")
        return [(torch.ones_like(arrays[0][:, 0, :, 0]) if shown is None else shown) != 0, *arrays]


class Seq2SeqEncoder(Encoder):
    """Runs an encoder-decoder's encoder, and makes the keys and values for cross-attention."""

    NAME = "encoder"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.project = _Sources(self.model)
        self.lock = threading.Lock()

    @torch.no_grad()
    def encode(self, inputs: Inputs, mask: Tensor | None) -> Any:
        if mask is None and "input_ids" in inputs:  # an exported encoder must have one
            mask = torch.ones_like(inputs["input_ids"])
        return self.model.get_encoder()(**inputs, attention_mask=mask, return_dict=True)

    @torch.no_grad()
    def sources(self, encoded: Tensor, mask: Tensor | None) -> list[EncoderKV]:
        """Return each row's encoder KV, without its padding."""
        if mask is None and self.model.main_input_name == "input_ids":
            mask = torch.ones_like(encoded[..., 0], dtype=torch.int64)
        with self.lock:
            shown, *arrays = self.project(encoded, mask)
        if shown.shape != arrays[0][:, 0, :, 0].shape or not shown.any(1).all():
            raise ValueError("attention_mask must be [batch, tokens], and show a token of each row")
        if any(x.isnan().any() for x in arrays):
            raise ValueError("the encoder makes NaN of this input")
        return [EncoderKV([x[row][:, own] for x in arrays]) for row, own in enumerate(shown)]

    def examples(self) -> Iterator[Inputs]:
        return examples.for_encoder(self.model)

    def results(self, inputs: Inputs) -> list[Tensor]:
        mask = inputs.get("attention_mask")
        name = self.model.main_input_name
        encoded = self.encode({name: inputs[name]}, mask)[0]
        return [x for source in self.sources(encoded, mask) for x in source.arrays]

    def parts(self) -> dict[str, nn.Module]:
        return {"encoder": self.model.get_encoder(), "sources": self.project}

    @torch.inference_mode(False)
    @torch.enable_grad()
    def weights(self, with_submodules: bool) -> dict[str, Tensor]:
        """Return the encoder's weights, and those of the decoder that the encoder KV depends on."""
        if not with_submodules:
            return {}
        state = self.model.state_dict()
        encoded = example_source(self.model, 1, EXAMPLE_TOKENS)
        # A weight goes into the encoder KV if that has a gradient with respect to it.
        weights = {k: x.detach().requires_grad_() for k, x in self.project.named_parameters()}
        _, *arrays = torch.func.functional_call(self.project, weights, (encoded,))
        total = torch.stack([x.sum() for x in arrays]).sum()
        slopes = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
        read = [x for x, slope in zip(weights.values(), slopes, strict=True) if slope is not None]
        read += [*self.model.get_encoder().parameters(), *self.model.buffers()]
        addresses = {x.data_ptr() for x in read}
        return {k: x for k, x in state.items() if x.data_ptr() in addresses and k != EXAMPLE_SOURCE}
