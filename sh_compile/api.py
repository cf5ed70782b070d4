"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .cache.budget import Budget
from .compiler import Settings, analyse
from .errors import import_extra
from .files import PathLike
from .hf.loading import find_tokenizer, load_settings, save_settings
from .hf.model import BudgetedModel
from .policies import Policy


def transform(
    model: nn.Module,
    budget: Budget | None = None,
    policy: str | Policy = "merge",
    kv_bits: int | None = None,
    backend: str = "inductor",
    chunk: int | None = None,
    repack: bool = False,
    mesh: DeviceMesh | None = None,
) -> BudgetedModel:
    """Rewrite a decoder to use a KV cache of fixed size. The model itself is not changed.

    Args:
        model: A transformers causal LM, or any module from token ids to logits.
        budget: Slots for each KV head, a list with one number a layer, a size such as ``"64MiB"``,
            ``"ramp:SLOTS"``, or a plan or its path. By default a fifth of the context length.
        policy: ``"merge"``, ``"scissorhands"``, ``"h2o"``, ``"window"``, or a ``Policy``.
        kv_bits: Store keys and values in 8 or 4 bits.
        backend: A torch.compile back end, or ``"eager"`` to run the graph uncompiled.
        chunk: Slots freed at a time, and the most tokens in one step.
        repack: Let the speed passes make their own copies of weights.
        mesh: Shard over the ranks of this one-dimensional mesh. All must make the same calls.

    Raises:
        UnsupportedModelError: The model cannot be rewritten wholly and correctly.
    """
    settings = Settings.checked(budget, policy, kv_bits, backend, chunk)
    program = analyse(model, mesh)
    if repack:
        program.repack()
    return program.build(settings)


def export_onnx(lm: BudgetedModel, folder: PathLike, tokenizer: Any = None) -> None:
    """Write a transformed model as a folder of standard ONNX that stands alone.

    The tokenizer is by default the one that goes with the model, if there is one.
    """
    for module in ("onnxruntime", "onnx_ir"):
        import_extra(module, "onnx")
    from .backends.onnx import export_folder

    if not isinstance(lm, BudgetedModel) or lm.graph_module is None or lm._policy is None:
        raise ValueError("export_onnx takes the result of sh_compile.transform(model)")
    if lm._engine.ranks is not None:
        raise ValueError("a sharded model cannot be exported: transform it without a mesh")
    tokenizer = tokenizer or find_tokenizer(lm.name_or_path)
    settings = [x for x in (lm.config, tokenizer) if x is not None]
    export_folder(
        folder, lm.graph_module, lm._engine, lm._policy, lm.report, lm.dtype, lm.name_or_path,
        lambda scratch: save_settings(scratch, lm.generation_config, *settings),
    )  # fmt: skip


def load_onnx(folder: PathLike, providers: Sequence[Any] | None = None) -> BudgetedModel:
    """Open an exported folder in ONNX Runtime, by default on the CPU."""
    import_extra("onnxruntime", "onnx")
    from .backends.onnx import open_folder

    engine, manifest = open_folder(folder, providers)
    config, generation_config = load_settings(folder)
    model_class = BudgetedModel.for_type(config.model_type)
    return model_class(engine, manifest.report, config, generation_config, manifest.dtype)
