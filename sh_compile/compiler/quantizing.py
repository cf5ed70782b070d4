"""Chooses how to quantize a model's weights, and checks the result.

At 4 bits the layers' inputs are always measured, and balanced against the weights. At 8 bits that
is worth its time only for a model with large outliers, so plain rounding is tried first.
A model that came quantized is not rounded again, unless fewer bits are asked for.
"""

from typing import NamedTuple

from torch import fx

from ..frontend.decoder import Decoder
from ..passes import Recipe, checkpoint_bits, pipeline
from ..progress import stage
from ..runtime.weights import BALANCED
from ..verify.quantized import TOLERANCES, QuantizationCheck

GOOD_ERROR = 0.1  # as `QuantizationCheck` measures it; up to here plain 8 bits are kept
CLEAR_GAIN = 0.8  # and beyond it too, unless balancing cuts their error to this share


class Quantized(NamedTuple):
    step: fx.GraphModule
    bits: int  # of most of its layers
    method: str  # for the fingerprint, by which a saved cache knows its model


class _Attempt(NamedTuple):
    recipe: Recipe
    step: fx.GraphModule
    error: float


def quantize(
    step: fx.GraphModule, original: Decoder, bits: int | None, first_token: int | None
) -> Quantized:
    """Quantize a step graph, or refuse the model if that wrecks it.

    ``first_token`` is the one that begins the model's texts, if it has one. Without ``bits``,
    only the weights that came quantized are packed.
    """
    check = QuantizationCheck(step, original)

    def attempt(recipe: Recipe) -> _Attempt:
        with stage("Quantizing the weights") as advance:
            quantized = pipeline.quantize(step, recipe, advance)
            return _Attempt(recipe, quantized, check.error_of(quantized))

    came_in = checkpoint_bits(step)
    if came_in is not None and came_in <= (bits or came_in):
        # The few weights that came as floats, or in other blocks, are rounded finely if at all.
        kept = attempt(Recipe(None if bits is None else 8, keeps_integers=True))
        check.verify(kept.step, kept.recipe, kept.error)
        return Quantized(kept.step, came_in, "as it came" if bits is None else "as it came, packed")

    assert bits is not None
    best = attempt(Recipe(bits)) if bits == 8 else None
    if best is None or best.error > GOOD_ERROR:
        with stage("Measuring the layers' inputs") as advance:
            activations = pipeline.measure_layers(step, first_token, advance)
        balanced = attempt(Recipe(bits, activations))
        if best is None or balanced.error < CLEAR_GAIN * best.error or best.error > TOLERANCES[8]:
            best = balanced
    check.verify(best.step, best.recipe, best.error)
    method = f"in {bits} bits" + ("" if best.recipe.activations is None else BALANCED)
    return Quantized(best.step, bits, method)
