"""The step graph and the eviction graphs, from torch to standard ONNX."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from ....errors import UnsupportedModelError, first_line
from ....layout import INPUT_DIMS, LOGITS, Group, Layout, Ports, StepInputs, output_name, state_dims
from ....layout.formats.manifest import HELD, VECTORS
from ....passes import facts, pipeline
from ....policies import Policy
from ....policies.eviction import Eviction
from .recorder import Recorder, UntranslatableError


def convert_step(gm: fx.GraphModule, layout: Layout, dtype: str | None = None) -> ir.Model:
    """In the model's own type, or in ``dtype``."""
    types = getattr(torch, layout.dtype), getattr(torch, dtype or layout.dtype)
    width = facts(gm).ports.width
    gm = pipeline.widen(gm, Ports(width)) if width else gm
    gm = pipeline.convert(pipeline.lower_for_onnx(gm), *types)
    layout = layout.converted(dtype or layout.dtype)
    recorder = Recorder(gm.state_dict(keep_vars=True), facts(gm).device)
    dims = INPUT_DIMS if layout.longest_step > 1 else INPUT_DIMS._replace(tokens=("batch", 1))
    ports = dims._asdict()
    if layout.recall is None:  # a row's position is then the number of its tokens
        del ports["start"]
    given = {name: recorder.add_input(name, shape, "int64") for name, shape in ports.items()}
    state = {t.name: t for t in layout.tensors}
    tensors = [recorder.add_input(n, state_dims(t), t.dtype) for n, t in state.items()]
    extras = [recorder.add_input(VECTORS, [VECTORS, width], "float32"), None] if width else []
    inputs = StepInputs(**{"start": given["seen"]} | given)
    with _refusing(facts(gm).model):
        logits, updates = recorder.run(gm.forward, *inputs, *tensors, *extras)
    recorder.add_output(LOGITS, logits, [*dims.pick, int(logits.shape[1])])
    for name, new in updates.items():
        recorder.add_output(output_name(name), new, state_dims(state[name]))
    model = recorder.finish()
    for value in list(model.graph.inputs):
        if value.name in state and not value.uses():  # such as notes that only eviction reads
            model.graph.inputs.remove(value)
    if width:
        _make_optional(model, VECTORS, np.zeros((1, width), np.float32))
    return model


def convert_eviction(eviction: Eviction, group: Group, policy: Policy) -> ir.Model:
    recorder = Recorder({})
    position = recorder.add_input("seen", [1], "int64")  # in the format, the two are the same
    held = recorder.add_input(HELD, [1], "int64")
    tensors = [recorder.add_input(t.field, t.shape, t.dtype) for t in group.tensors]
    with _refusing(policy.describe()):
        results = recorder.run(functools.partial(eviction, policy), position, held, *tensors)
    for t, new in zip(group.tensors, results, strict=True):
        recorder.add_output(output_name(t.field), new, t.shape)
    model = recorder.finish()
    _make_optional(model, HELD, np.zeros(1, np.int64))  # for hosts that hold nothing
    return model


def _make_optional(model: ir.Model, name: str, default: np.ndarray) -> None:
    optional = next(value for value in model.graph.inputs if value.name == name)
    optional.const_value = ir.tensor(default, name=name)
    model.graph.register_initializer(optional)


@contextlib.contextmanager
def _refusing(owner: str) -> Iterator[None]:
    try:
        yield
    except UntranslatableError as error:
        raise UnsupportedModelError(owner, str(error), "it has no form in standard ONNX") from error
    except Exception as error:
        raise UnsupportedModelError(owner, "export to ONNX", first_line(error)) from error
