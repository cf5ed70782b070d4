"""Converting the step graph and the eviction graphs from torch to standard ONNX.

A *step* is one run of the decoder on a few tokens of each row of a batch, with its cache.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx

from ....errors import UnsupportedModelError, first_line
from ....layout import (
    FEATURES,
    HIDDEN,
    INPUT_DIMS,
    LOGITS,
    Group,
    Layout,
    OptionalIO,
    StepInputs,
    output_name,
    state_dims,
)
from ....layout.formats.onnx_manifest import HELD, OFFSETS, VECTORS, TensorSpec
from ....passes import facts, pipeline
from ....policies import Policy
from ....policies.eviction import Eviction
from .recorder import Recorder, UntranslatableError


def convert_step(gm: fx.GraphModule, layout: Layout, dtype: str | None = None) -> ir.Model:
    """Convert a step graph with a cache, in the model's own type or else in ``dtype``."""
    own_type = getattr(torch, layout.dtype)
    exported_type = getattr(torch, dtype or layout.dtype)
    optional_io = facts(gm).optional_io
    gm = pipeline.widen(gm, optional_io, hidden_apart=True) if any(optional_io) else gm
    gm = pipeline.convert(pipeline.lower_for_onnx(gm), own_type, exported_type)
    layout = layout.converted(dtype or layout.dtype)
    recorder = Recorder(gm.state_dict(keep_vars=True), facts(gm).device)
    dims = INPUT_DIMS if layout.longest_step > 1 else INPUT_DIMS._replace(tokens=("batch", 1))
    shapes = dims._asdict()
    if layout.recall is None:  # a row's position is then the number of its tokens
        del shapes["start"]
    given = {name: recorder.add_input(name, shape, "int64") for name, shape in shapes.items()}
    state = {t.name: t for t in layout.tensors}
    tensors = [recorder.add_input(n, state_dims(t), t.dtype) for n, t in state.items()]
    inputs = StepInputs(**{"start": given["seen"]} | given)
    with _refusing(facts(gm).model):
        optional = (
            _add_optional_inputs(recorder, optional_io, inputs.tokens, layout.dtype)
            if any(optional_io)
            else []
        )
        logits, updates = recorder.run(gm.forward, *inputs, *tensors, *optional)
    recorder.add_output(LOGITS, logits, [*dims.pick, int(logits.shape[1])])
    for name in (name for name in updates if name in state):
        recorder.add_output(output_name(name), updates[name], state_dims(state[name]))
    if optional_io.hidden:
        recorder.add_output(HIDDEN, updates[HIDDEN], [*dims.pick, optional_io.hidden])
    if layout.index is not None:
        index = layout.index
        recorder.add_output(
            FEATURES, updates[FEATURES], ["all_tokens", index.num_features, index.width]
        )
    model = recorder.finish()
    for value in list(model.graph.inputs):
        if value.name in state and not value.uses():  # such as notes that only eviction reads
            model.graph.inputs.remove(value)
    if optional_io.width:
        _make_optional(model, VECTORS, np.zeros((1, optional_io.width), np.float32))
    if optional_io.axes:
        _make_optional(model, OFFSETS, np.zeros((1, optional_io.axes), np.int64))
    return model


def _add_optional_inputs(
    recorder: Recorder, optional_io: OptionalIO, tokens: Tensor, dtype: str
) -> list[Tensor | None]:
    embeddings = offsets = None
    if optional_io.width:
        embeddings = recorder.add_input(VECTORS, [VECTORS, optional_io.width], "float32")
    if optional_io.axes:
        given = recorder.add_input(OFFSETS, [OFFSETS, optional_io.axes], "int64")
        offsets = recorder.run(_for_every_token, given, tokens)
    types = itertools.chain(["float32"], itertools.repeat(dtype))  # the bias comes first
    named = optional_io.source_dims().items()
    encoder_kv = [recorder.add_input(name, dims, next(types)) for name, dims in named]
    return [embeddings, offsets, *encoder_kv]


def _for_every_token(offsets: Tensor, tokens: Tensor) -> Tensor:
    """Give each token a row of ``offsets``.

    The last row serves all later tokens, so that a default of one row fits any step.
    """
    numbers = torch.arange(tokens.numel(), device=tokens.device)
    return offsets.index_select(0, numbers.clamp(max=offsets.shape[0] - 1))


def convert_eviction(eviction: Eviction, group: Group, policy: Policy) -> ir.Model:
    """Convert the eviction of one row of a group, which is a set of heads with the same budget."""
    recorder = Recorder({})
    position = recorder.add_input("seen", [1], "int64")  # "seen" is the format's name for it
    reserved = recorder.add_input(HELD, [1], "int64")
    tensors = [recorder.add_input(t.field, t.shape, t.dtype) for t in group.tensors]
    with _refusing(policy.describe()):
        results = recorder.run(functools.partial(eviction, policy), position, reserved, *tensors)
    for t, new in zip(group.tensors, results, strict=True):
        recorder.add_output(output_name(t.field), new, t.shape)
    model = recorder.finish()
    _make_optional(model, HELD, np.zeros(1, np.int64))  # for callers that reserve no slots
    return model


def spec_of(value: ir.Value) -> TensorSpec:
    """Describe a graph's input or output for the manifest."""
    assert value.name is not None and value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return TensorSpec(name=value.name, dtype=value.dtype.numpy().name, shape=shape)


def _make_optional(model: ir.Model, name: str, default: np.ndarray) -> None:
    """Give an input a default, which makes it optional in ONNX."""
    optional = next(value for value in model.graph.inputs if value.name == name)
    optional.const_value = ir.tensor(default, name=name)
    model.graph.register_initializer(optional)


@contextlib.contextmanager
def _refusing(owner: str) -> Iterator[None]:
    """Turn any failure to convert into an UnsupportedModelError that names ``owner``."""
    try:
        yield
    except UntranslatableError as error:
        raise UnsupportedModelError(owner, str(error), "it has no form in standard ONNX") from error
    except Exception as error:
        raise UnsupportedModelError(owner, "export to ONNX", first_line(error)) from error
