"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .backends.torch.device import TorchDevice
from .compiler import Settings, analyse
from .errors import import_extra
from .files import PathLike
from .integrations.loading import find_tokenizer, load_settings, save_settings
from .integrations.model import BudgetedModel
from .layout.budget import Budget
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
    recall: bool = False,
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
        recall: Keep the token ids, and bring evicted text back when it is needed. A text may then
            have any length, and a cache can go back.

    Raises:
        UnsupportedModelError: The model cannot be rewritten wholly and correctly.
    """
    settings = Settings.checked(budget, policy, kv_bits, backend, chunk, recall)
    program = analyse(model, mesh)
    return BudgetedModel.build(program.repacked() if repack else program, settings)


def export_onnx(lm: BudgetedModel, folder: PathLike, tokenizer: Any = None) -> None:
    """Write a transformed model as a folder of standard ONNX that stands alone.

    The tokenizer is by default the one that goes with the model, if there is one.
    """
    for module in ("onnxruntime", "onnx_ir"):
        import_extra(module, "onnx")
    from .backends.onnx.export.folder import export_folder

    if not isinstance(lm, BudgetedModel) or lm.compiled is None:
        raise ValueError("export_onnx takes the result of sh_compile.transform(model)")
    if lm.ranks is not None:
        raise ValueError("a sharded model cannot be exported: transform it without a mesh")
    tokenizer = tokenizer or find_tokenizer(lm.name_or_path)
    settings = [x for x in (lm.config, tokenizer) if x is not None]
    export_folder(
        folder, lm.compiled.graph, lm.engine, lm.compiled.policy, lm.report, lm.name_or_path,
        lambda scratch: save_settings(scratch, lm.generation_config, *settings),
    )  # fmt: skip


def load_onnx(folder: PathLike, providers: Sequence[Any] | None = None) -> BudgetedModel:
    """Open an exported folder in ONNX Runtime, by default on the CPU."""
    import_extra("onnxruntime", "onnx")
    from .backends.onnx.run.runner import open_folder
    from .backends.onnx.run.sessions import check_providers, device_name

    checked = check_providers(providers)
    device = TorchDevice(device_name(checked))
    engine, report = open_folder(folder, checked, device, torch.get_num_threads())
    config, generation_config = load_settings(folder)
    return BudgetedModel.for_type(config.model_type)(engine, report, config, generation_config)
