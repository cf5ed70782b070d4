"""What a transformers model does with images and audio, before its text decoder.

That stays the model's own code. It runs on a weight-sharing copy, whose decoder raises an exception
that carries the embeddings and positions that it was given.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...passes import ModuleBoundaries
from ..decoder import device_of
from . import examples
from .encoder import Encoder, Inputs

# Arguments that say how to run a model, and are no input to it.
SETTINGS = (
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "logits_to_keep",
)
FOR_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels")
CACHES = ("past_key_values", "cache")


def find_boundaries(model: nn.Module, inner: Any) -> ModuleBoundaries:
    """Return the paths, within ``model``, of the token embedding, rotary embedding and body.

    ``inner`` is the transformers model, which ``model`` is or wraps.
    """

    def paths(wanted: object) -> tuple[str, ...]:
        modules = model.named_modules(remove_duplicate=False)
        return tuple(path for path, module in modules if path and module is wanted)

    body = inner.get_decoder()
    return ModuleBoundaries(
        embedding=paths(inner.get_input_embeddings()),
        rotary=paths(getattr(body, "rotary_emb", None)),
        body=paths(body),
    )


class Embedded(NamedTuple):
    """What a multimodal model gives its decoder for a prompt."""

    vectors: Tensor  # [B, T, width]
    is_own: Tensor  # [B, T]: whether an embedding is just that of its id
    positions: Tensor | None  # [axes, B, T], if the model gives its decoder any


class _ReachedError(Exception):
    """Stops a model at its decoder. ``args`` has that call's positional and keyword arguments."""


class MultimodalEncoder(Encoder):
    """Turns a prompt with images or audio into the decoder's input embeddings."""

    NAME = "towers"

    def __init__(self, model: Any) -> None:
        """Keep the token embeddings, and drop the decoder's layers and the head."""
        super().__init__(model)
        body = self.model.get_decoder()
        head = self.model.get_output_embeddings()
        self.embedding = self.model.get_input_embeddings()
        _, *self.decoder_inputs = inspect.signature(type(body).forward).parameters
        for module in list(self.model.modules()):
            for name, child in list(module.named_children()):
                if child is head or (module is body and self.embedding not in child.modules()):
                    setattr(module, name, None)
        body.forward = _stop
        own = inspect.signature(self.model.forward).parameters.values()
        named = {p.name for p in own if p.kind is not p.VAR_KEYWORD}
        self.inputs = named - {*SETTINGS, *FOR_TEXT, *CACHES}
        self.lock = threading.Lock()

    @torch.no_grad()
    def __call__(self, tokens: Tensor, mask: Tensor, inputs: dict[str, Any]) -> Embedded:
        """Run the model up to its decoder. Raise ``ValueError`` if the cache cannot follow it."""
        tokens, mask = (x.to(device_of(self.embedding)).long() for x in (tokens, mask))
        given = self._given_to_decoder(tokens, mask, inputs)
        names = ", ".join(inputs)
        shown = given.pop("attention_mask", None)
        if not (shown is None or (isinstance(shown, Tensor) and torch.equal(shown.long(), mask))):
            raise ValueError(
                f"{names} is not supported: the model then builds its own mask, as for attention "
                "in both directions within an image, and this cache is causal"
            )
        vectors = given.pop("inputs_embeds", None)
        positions = given.pop("position_ids", None)
        others = [name for name in given if name not in SETTINGS]
        if others:
            raise ValueError(f"{names} is not supported: the model gives its decoder {others[0]}")
        if vectors is None or vectors.shape[:2] != tokens.shape:
            raise ValueError(f"{names} is not supported: the model adds tokens of its own")
        if vectors.isnan().any():
            raise ValueError(f"the model makes NaN of {names}")
        is_own = (vectors == self.embedding(tokens).to(vectors)).all(2)
        if positions is not None and positions.ndim == 2:
            # A plain arange is what the model uses when it is given none, and it counts padding
            # too.
            is_default = positions.tolist() == [list(range(tokens.shape[1]))]
            positions = None if is_default else positions[None]
        return Embedded(vectors, is_own, positions)

    def examples(self) -> Iterator[Inputs]:
        with contextlib.suppress(AttributeError):  # the config follows other conventions
            yield from examples.for_multimodal(self.model)

    def results(self, inputs: Inputs) -> list[Tensor]:
        tokens = inputs["input_ids"]
        own = {name: x for name, x in inputs.items() if name not in FOR_TEXT}
        vectors, is_own, at = self(tokens, inputs.get("attention_mask", tokens >= 0), own)
        if is_own.all():
            raise ValueError("the example has no image or audio")
        return [vectors[~is_own], vectors[is_own], *([] if at is None else [at])]

    def parts(self) -> dict[str, nn.Module]:
        ours = {self.embedding, self.model.get_decoder()}
        return {
            name: module
            for name, module in self.model.named_modules()
            if any(True for _ in module.parameters()) and ours.isdisjoint(module.modules())
        }

    def weights(self, with_submodules: bool) -> dict[str, Tensor]:
        left_out = () if with_submodules else tuple(f"{name}." for name in self.parts())
        return {k: x for k, x in self.model.state_dict().items() if not k.startswith(left_out)}

    def _given_to_decoder(
        self, tokens: Tensor, mask: Tensor, inputs: dict[str, Any]
    ) -> dict[str, Any]:
        with self.lock:
            for module in (m for m in self.model.modules() if hasattr(m, "rope_deltas")):
                module.rope_deltas = None  # of the last call's images
            try:
                self.model(input_ids=tokens, attention_mask=mask, use_cache=False, **inputs)
            except _ReachedError as reached:
                args, kwargs = reached.args
                given = dict(zip(self.decoder_inputs, args, strict=False)) | kwargs
                return {name: x for name, x in given.items() if x is not None}
        raise ValueError(
            f"{', '.join(inputs)} is not supported: the model does not call its decoder"
        )


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _ReachedError(args, kwargs)
