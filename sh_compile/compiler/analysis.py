"""The half of compiling that no setting affects: capture, proofs, and the first comparisons."""

from dataclasses import replace

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh

from ..backends.torch.device import TorchDevice, plain_mode
from ..backends.torch.kernels import beside_the_build
from ..distributed.ranks import Ranks
from ..distributed.sharding import shard
from ..errors import UnsupportedModelError, honest_about_memory, refusing
from ..frontend import lines, patches
from ..frontend.branches import past_branches
from ..frontend.changes import ModelWatch
from ..frontend.decoder import CallModel, Decoder
from ..frontend.hf.adapt import boundaries_of, is_encoder_decoder
from ..frontend.model import capture_model
from ..passes import LONGEST, facts, find_cache_spec, holds_integers, pipeline, whole_sequence
from ..verify import verified_optional_io, verified_sources, verify_far
from .identity import AUTOCASTING, agreement, observed, step_arithmetic
from .program import Program


@plain_mode(*AUTOCASTING)
@honest_about_memory()
@patches.exclusive()
def analyse(
    model: nn.Module, mesh: DeviceMesh | None = None, call: CallModel | None = None
) -> Program:
    """Capture a model, prove that it can have a cache, and check the result against it.

    Raises ``UnsupportedModelError`` if any of that fails.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if not (call is None or callable(call)):
        raise ValueError(f"call must be a function of the model and the ids, not {call!r}")
    ranks = None if mesh is None else Ranks(mesh)
    with refusing(type(model).__name__, lines.of_model(model)):
        return _analyse(model, ranks, call)


def _analyse(model: nn.Module, ranks: Ranks | None, call: CallModel | None) -> Program:
    if ranks is not None and is_encoder_decoder(model):
        raise UnsupportedModelError(
            type(model).__name__, "mesh", "an encoder-decoder is not sharded"
        )
    captured = capture_model(model, None if ranks is None else ranks.device, call)
    cells = list(map(pipeline.canonicalize_cell, captured.cells))
    whole = pipeline.canonicalize(captured.path.graph)
    captured.tracer.prove(captured.path)
    whole = past_branches(captured, whole)
    weights = captured.weights
    share = None
    if ranks is not None:
        if holds_integers(whole):
            reason = "a model that came quantized is not sharded. Load it with dequantize=True"
            raise UnsupportedModelError(captured.description.name, "mesh", reason)
        whole, cells, weights, share = shard(whole, cells, ranks, captured.read)
    step = pipeline.make_step(whole, cells)
    # If no rank has the original, the sharded graph without a cache stands for it.
    original = captured.original or (Decoder(step, _in_one_step) if cells else Decoder(whole))
    cache_spec = replace(find_cache_spec(whole), recurrent=facts(step).recurrent)
    watch = ModelWatch(
        model,
        call,
        agreement(step, cache_spec, frozen=share is not None),
        shared=_shared_tensors(step, captured.asked),
        keep_model=share is None,
    )
    program = Program(
        model=captured,
        whole=whole,
        step=step,
        cache_spec=cache_spec,
        weights=observed(watch.following(weights), step, cache_spec, share),
        original=original,
        source=model,
        share=share,
        call=call,
        watch=watch,
    )
    if captured.original is not None:
        longest = program.bounds.longest or LONGEST
        with beside_the_build():
            verify_far(step, original, step_arithmetic(step, cache_spec), longest)
        if is_encoder_decoder(original.model):
            device = TorchDevice(facts(step).device)
            facts(step).optional_io = verified_sources(
                step, original, step_arithmetic(step, cache_spec), device
            )
        elif call is None:
            facts(step).boundaries = boundaries_of(original.model)
            facts(step).optional_io = verified_optional_io(
                step, original, step_arithmetic(step, cache_spec)
            )
    return program


def _shared_tensors(step: fx.GraphModule, asked: frozenset[Tensor]) -> list[Tensor]:
    """Return the tensors whose edits the graph follows: those that only the graph has read."""
    read = facts(step).evaluated | {x.data_ptr() for x in asked}
    return [x for x in (*step.parameters(), *step.buffers()) if x.data_ptr() not in read]


def _in_one_step(step: nn.Module, tokens: Tensor) -> Tensor:
    assert isinstance(step, fx.GraphModule)
    return step(*whole_sequence(step, tokens[0], torch.arange(tokens.shape[1])))[0]
