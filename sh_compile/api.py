"""The public functions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .backends.encoders import read_encoder
from .backends.torch.default_device import without_default_device
from .backends.torch.device import TorchDevice
from .backends.torch.runner import check_backend
from .backends.torch.saved.reading import open_saved
from .compiler import CompileOptions, analyse
from .errors import import_extra
from .files import PathLike
from .frontend.decoder import CallModel
from .integrations.factory import build_model, wrap_engine
from .integrations.hub import load_settings
from .integrations.model import BudgetedModel
from .layout import dtype_name
from .layout.budget import Budget
from .layout.formats.folders import read_manifest
from .layout.formats.onnx_manifest import OnnxManifest
from .layout.formats.torch_manifest import TorchManifest
from .policies import Policy
from .report import Report
from .runtime import Engine


def transform(
    model: nn.Module,
    budget: Budget | None = None,
    policy: str | Policy = "merge",
    kv_bits: int | None = None,
    backend: str = "inductor",
    chunk: int | None = None,
    repack: bool = False,
    mesh: DeviceMesh | None = None,
    recall: bool | None = None,
    weight_bits: int | None = None,
    call: CallModel | None = None,
) -> BudgetedModel:
    """Rewrite a decoder to use a KV cache of fixed size. The model itself is not changed.

    Args:
        model: A transformers causal LM, vision-language model or encoder-decoder, or any module
            from token ids to logits.
        budget: Slots for each KV head, a list with one number a layer, a size such as ``"64MiB"``,
            a share of the context length such as ``0.2``, ``"ramp:SLOTS"``, or a plan or its path.
            By default a fifth of the context length.
        policy: ``"merge"``, ``"scissorhands"``, ``"h2o"``, ``"window"``, or a ``Policy``.
        kv_bits: Store keys and values in 8 or 4 bits.
        backend: A torch.compile back end, or ``"eager"`` to run the graph uncompiled.
        chunk: Slots freed at a time, and the most tokens in one step.
        repack: Let the speed passes make their own copies of weights.
        mesh: Shard over the ranks of this one-dimensional mesh. All must make the same calls.
        recall: Bring evicted text back when it is needed; a text may then have any length. By
            default it is on wherever the model can have it. True insists, and False only evicts.
        weight_bits: Make a copy of the weights in 8 or 4 bits, and use that alone.
        call: ``call(model, ids)`` gives the logits for ids [batch, tokens] from position 0, where
            ``model(ids)`` does not. It gets a copy of the model, and must use that one.

    Raises:
        UnsupportedModelError: The model cannot be rewritten wholly and correctly.
    """
    settings = CompileOptions.checked(budget, policy, kv_bits, backend, chunk, recall, weight_bits)
    return build_model(analyse(model, mesh, call), settings, repack)


def export_onnx(
    lm: BudgetedModel,
    folder: PathLike,
    tokenizer: Any = None,
    dtype: str | torch.dtype | None = None,
    example: Mapping[str, Any] | None = None,
) -> None:
    """Write a transformed model as a folder of standard ONNX that stands alone.

    Args:
        tokenizer: Or a processor. By default the one that goes with the model, if there is one.
        dtype: float32 or float16, for a model in 16 bits. By default bfloat16 becomes float32.
        example: What the model's processor returns, where the inputs of its towers or its encoder
            do not follow from its configuration.
    """
    if not isinstance(lm, BudgetedModel) or lm.compiled is None:
        raise ValueError("export_onnx takes the result of sh_compile.transform(model)")
    name = None if dtype is None else dtype_name(dtype)
    export_made(lambda: lm, folder, tokenizer, name, example)


def export_made(
    make: Callable[[], BudgetedModel],
    folder: PathLike,
    tokenizer: Any,
    dtype: str | None = None,
    example: Mapping[str, Any] | None = None,
) -> None:
    """A model that is made only for the export is freed before that is loaded to be verified."""
    for module in ("onnxruntime", "onnx_ir"):
        import_extra(module, "onnx")
    from .backends.onnx.export.folder import Exportable, export_folder

    def exportable() -> Exportable:
        lm = make()
        assert lm.compiled is not None
        return lm.as_bundle(tokenizer, example), lm.compiled.graph, lm.compiled.policy

    export_folder(folder, exportable, dtype)


@without_default_device()
def load(
    folder: PathLike,
    device: str | torch.device = "cpu",
    backend: str | None = None,
    trust_native: bool = False,
) -> BudgetedModel:
    """Open a saved or an exported folder.

    Args:
        device: Where to run it.
        backend: For a saved folder, in place of the one that it was saved with.
        trust_native: Run a saved folder's native libraries even if you have not built them.
            Otherwise its graph is compiled again.
    """
    device = torch.device(device)
    if isinstance(manifest := read_manifest(folder), TorchManifest):
        check_backend(backend or "eager")
        engine, report = open_saved(folder, device, backend, trust_native)
        dtype = getattr(torch, manifest.dtype)
        return _as_model(folder, engine, report, dtype, device)
    if backend is not None:
        raise ValueError(f"backend does not apply to {folder}: an export runs in ONNX Runtime")
    return load_onnx(folder, providers_for(device))


@without_default_device()
def load_onnx(
    folder: PathLike, providers: Sequence[Any] | None = None, modified: bool = False
) -> BudgetedModel:
    """Open an exported folder in ONNX Runtime, by default on the CPU.

    ``modified`` accepts graphs that have been changed since the export.
    """
    import_extra("onnxruntime", "onnx")
    from .backends.onnx.run.runner import open_folder
    from .backends.onnx.run.sessions import check_providers, device_name

    checked = check_providers(providers)
    device = TorchDevice(device_name(checked))
    threads = torch.get_num_threads()
    engine, report = open_folder(folder, checked, device, threads, modified)
    lm = _as_model(folder, engine, report, torch.float32, torch.device("cpu"))
    if lm.input_encoder is not None:
        from .backends.onnx.subgraphs.run import use_subgraphs

        use_subgraphs(
            lm.input_encoder, Path(folder), OnnxManifest.read(folder).parts or (), checked, threads
        )
    return lm


def providers_for(device: torch.device) -> list[Any] | None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"an exported folder runs on cpu or cuda, not on {device}")
    on_cuda = [("CUDAExecutionProvider", {"device_id": device.index or 0})]
    return on_cuda if device.type == "cuda" else None


def _as_model(
    folder: PathLike, engine: Engine, report: Report, dtype: torch.dtype, device: torch.device
) -> BudgetedModel:
    """Wrap a folder's engine. ``dtype`` and ``device`` are for its encoder, if it has one."""
    config, generation_config = load_settings(folder)
    encoder = read_encoder(Path(folder), read_manifest(folder), config, dtype, device)
    return wrap_engine(
        engine, report, config=config, generation_config=generation_config, encoder=encoder
    )
