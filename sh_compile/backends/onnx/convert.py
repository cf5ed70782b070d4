"""The step graph and the eviction graphs, from torch to standard ONNX."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor, fx

from ... import passes
from ...cache.eviction import Eviction
from ...cache.layout import Group, Layout
from ...errors import UnsupportedModelError, first_line
from ...ops import experts, slots
from ...policies import Policy
from .manifest import output_name
from .recorder import Dims, Recorder, UntranslatableError


@torch.library.custom_op("sh_compile::write_slots", mutates_args=())
def _write_slots(state: Tensor, index: Tensor, new: Tensor) -> Tensor:
    """Reaches the recorder whole, to become one ScatterND from graph input to graph output."""
    return slots.write_slots(state, index, new)


_write_slots.register_fake(lambda state, index, new: torch.empty_like(state))


def longest_step(gm: fx.GraphModule, layout: Layout) -> int:
    """A scan would need a Loop, which CUDA graphs cannot hold, so it takes a token at a time."""
    return 1 if any(node.op == "call_module" for node in gm.graph.nodes) else layout.longest_step


def convert_step(gm: fx.GraphModule, layout: Layout) -> ir.Model:
    gm = passes.lower_nodes(passes.clone(gm))
    gm = passes.put_tokens_first(passes.fuse_rotations(passes.fuse_norms(gm)))
    passes.retarget(gm, slots.write_slots, torch.ops.sh_compile.write_slots.default)
    passes.retarget(gm, experts.EXPERT_LINEAR, experts.gathered_linear)
    passes.finish(gm)

    tokens = "tokens" if longest_step(gm, layout) > 1 else 1
    dims: dict[str, Dims] = {"tokens": ["batch", tokens], "seen": ["batch"], "count": ["batch"]}
    dims["pick"] = ["picks"]
    for group in layout.groups:
        for t in group.tensors:
            dims[t.name] = ["batch", t.shape[0], f"slots_{group.slots}", *t.shape[2:]]
    dims |= {t.name: ["batch", *t.shape] for t in layout.carried}
    dtypes = {t.name: t.torch_dtype for t in layout.tensors}

    recorder = Recorder(gm.state_dict(keep_vars=True))
    inputs = [
        recorder.add_input(name, shape, dtypes.get(name, torch.int64), gm.meta["device"])
        for name, shape in dims.items()
    ]
    with _refusing(gm.meta["model"]):
        logits, updates = recorder.run(gm.forward, *inputs)
    recorder.add_output("logits", logits, ["picks", int(logits.shape[1])])
    for name, new in updates.items():
        recorder.add_output(output_name(name), new, dims[name])
    model = recorder.builder.finish()
    for value in list(model.graph.inputs):
        if value.name in dtypes and not value.uses():  # such as notes that only eviction reads
            model.graph.inputs.remove(value)
    return model


def convert_eviction(eviction: Eviction, group: Group, policy: Policy) -> ir.Model:
    recorder, cpu = Recorder({}), torch.device("cpu")
    seen = recorder.add_input("seen", [1], torch.int64, cpu)
    tensors = [recorder.add_input(t.field, t.shape, t.torch_dtype, cpu) for t in group.tensors]
    with _refusing(policy.describe()):
        results = recorder.run(functools.partial(eviction, policy), seen, *tensors)
    for t, new in zip(group.tensors, results, strict=True):
        recorder.add_output(output_name(t.field), new, t.shape)
    return recorder.builder.finish()


@contextlib.contextmanager
def _refusing(owner: str) -> Iterator[None]:
    try:
        yield
    except UntranslatableError as error:
        raise UnsupportedModelError(owner, str(error), "it has no form in standard ONNX") from error
    except Exception as error:
        raise UnsupportedModelError(owner, "export to ONNX", first_line(error)) from error
