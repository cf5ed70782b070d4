"""The public functions: ``transform`` a model, export it to ONNX, and load a folder again."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from .backends.encoders import read_encoder
from .backends.onnx.form import Form
from .backends.torch.default_device import without_default_device
from .backends.torch.device import TorchDevice
from .backends.torch.kernels import build_kernels_meanwhile
from .backends.torch.runner import check_backend
from .backends.torch.saved.reading import open_saved
from .compiler import CompileOptions, analyse
from .errors import import_extra
from .files import PathLike
from .frontend.decoder import CallModel, device_of
from .integrations.factory import build_model, wrap_engine
from .integrations.hub import load_settings
from .integrations.model import BudgetedModel
from .integrations.subfolders import find_subfolders
from .layout import dtype_name
from .layout.budget import Budget
from .layout.formats.folders import read_manifest
from .layout.formats.onnx_manifest import OnnxManifest
from .layout.formats.torch_manifest import TorchManifest
from .policies import Policy
from .progress import stage
from .report import Report
from .runtime import Engine

# An ONNX Runtime execution provider: its name, or its name and its options.
ProviderArgument = str | tuple[str, dict[str, Any]]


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
        budget: Slots for each KV head, where a slot holds one token's key and value. Or a list with
            one number a layer, a size such as ``"64MiB"``, a share of the context length such as
            ``0.2``, ``"ramp:SLOTS"``, or a plan from ``calibrate`` or its path. By default a fifth
            of the context length, from 128 to 4096.
        policy: What to evict: ``"merge"``, ``"scissorhands"``, ``"h2o"``, ``"window"``, or a
            ``Policy``.
        kv_bits: Quantize the cached keys and values to 8 or 4 bits.
        backend: A torch.compile back end, or ``"eager"`` to run the graph uncompiled.
        chunk: Slots freed at a time, and the most tokens in one step.
        repack: Copy weights into faster layouts, such as one matrix for q, k and v.
        mesh: Shard over the ranks of this one-dimensional mesh. All must make the same calls.
        recall: Bring evicted text back when it is needed; a text may then have any length. By
            default it is on wherever the model can have it. True insists, and False only evicts.
        weight_bits: Quantize a copy of the weights to 8 or 4 bits, and use only that copy.
        call: ``call(model, ids)`` gives the logits for ids [batch, tokens] from position 0, where
            ``model(ids)`` does not. It gets a copy of the model, and must use that one.

    Raises:
        UnsupportedModelError: The model cannot be rewritten wholly and correctly.
    """
    options = CompileOptions.checked(
        budget=budget,
        policy=policy,
        kv_bits=kv_bits,
        backend=backend,
        chunk=chunk,
        recall=recall,
        weight_bits=weight_bits,
    )
    if isinstance(model, nn.Module):
        build_kernels_meanwhile(backend, device_of(model))
    with stage("Capturing the graph"):
        program = analyse(model, mesh, call)
    with stage("Inserting the cache and verifying"):
        subfolders = find_subfolders(program.model.description.config.name_or_path, model)
        return build_model(program, options, repack, subfolders)


def export_onnx(
    lm: BudgetedModel,
    folder: PathLike,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    dtype: str | torch.dtype | None = None,
    example: Mapping[str, Any] | None = None,
    per_channel: bool = False,
) -> None:
    """Write a transformed model as a folder of standard ONNX that stands alone.

    Args:
        lm: What ``transform`` returned.
        folder: Where to write the export.
        tokenizer: The tokenizer or processor to store with it. By default the model's own, if it
            has one.
        dtype: float32 or float16, for a model in 16 bits. By default bfloat16 becomes float32.
        example: What the model's processor returns, where the inputs of its vision, audio or text
            encoder do not follow from its configuration.
        per_channel: Round 8-bit weights again, to one scale for each output channel. On a CPU
            prompts and batches are then far faster, for a little precision. Not for a GPU.
    """
    if not isinstance(lm, BudgetedModel) or lm.compiled is None:
        raise ValueError("export_onnx takes the result of sh_compile.transform(model)")
    name = None if dtype is None else dtype_name(dtype)
    build_and_export(
        lambda: lm, folder, tokenizer, dtype=name, example=example, per_channel=per_channel
    )


def build_and_export(
    build: Callable[[], BudgetedModel],
    folder: PathLike,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    *,
    dtype: str | None = None,
    example: Mapping[str, Any] | None = None,
    per_channel: bool = False,
) -> None:
    """Export the model that ``build`` returns. The other arguments are those of ``export_onnx``.

    If nothing else refers to the model, its memory is freed before the export is loaded to be
    verified.
    """
    for module in ("onnxruntime", "onnx_ir"):
        import_extra(module, "onnx")
    from .backends.onnx.export.folder import Exportable, export_folder

    def exportable() -> Exportable:
        lm = build()
        assert lm.compiled is not None
        return lm.as_bundle(tokenizer, example), lm.compiled.graph, lm.compiled.policy

    export_folder(folder, exportable, Form(dtype, per_channel))


@without_default_device()
def load(
    folder: PathLike,
    device: str | torch.device = "cpu",
    backend: str | None = None,
    trust_native: bool = False,
) -> BudgetedModel:
    """Open a saved or an exported folder, as a model like the one that ``transform`` returns.

    Args:
        folder: What ``lm.save_pretrained`` or ``export_onnx`` wrote.
        device: Where to run it.
        backend: A torch.compile back end for a saved folder, instead of the one it was saved with.
        trust_native: Run a saved folder's native libraries even if you have not built them.
            Otherwise its graph is compiled again.
    """
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())  # as its tensors will say
    manifest = read_manifest(folder)
    if isinstance(manifest, TorchManifest):
        check_backend(backend or "eager")
        with stage(f"Loading {folder}"):
            engine, report = open_saved(folder, device, backend, trust_native)
            dtype = getattr(torch, manifest.dtype)
            return _as_model(folder, engine, report, dtype=dtype, device=device)
    if backend is not None:
        raise ValueError(f"backend does not apply to {folder}: an export runs in ONNX Runtime")
    return load_onnx(folder, providers_for(device))


@without_default_device()
def load_onnx(
    folder: PathLike, providers: Sequence[ProviderArgument] | None = None, modified: bool = False
) -> BudgetedModel:
    """Open an exported folder in ONNX Runtime, by default on the CPU.

    Args:
        folder: What ``export_onnx`` wrote.
        providers: The execution providers, as ``onnxruntime.InferenceSession`` takes them.
        modified: Accept graphs that have been changed since the export.
    """
    import_extra("onnxruntime", "onnx")
    from .backends.onnx.run.runner import open_folder
    from .backends.onnx.run.sessions import check_providers, device_name

    checked = check_providers(providers)
    device = TorchDevice(device_name(checked))
    threads = torch.get_num_threads()
    with stage(f"Loading {folder}"):
        engine, report = open_folder(folder, checked, device, threads=threads, modified=modified)
    lm = _as_model(folder, engine, report, dtype=torch.float32, device=torch.device("cpu"))
    if lm.input_encoder is not None:
        from .backends.onnx.subgraphs.run import use_subgraphs

        subgraphs = OnnxManifest.read(folder).parts or ()
        use_subgraphs(lm.input_encoder, Path(folder), subgraphs, checked, threads=threads)
    return lm


def providers_for(device: torch.device) -> list[ProviderArgument] | None:
    """Return ONNX Runtime's execution providers for a torch device. None stands for the CPU's."""
    if device.type == "cpu":
        return None
    if device.type == "cuda":
        return [("CUDAExecutionProvider", {"device_id": device.index or 0})]
    raise ValueError(f"an exported folder runs on cpu or cuda, not on {device}")


def _as_model(
    folder: PathLike, engine: Engine, report: Report, *, dtype: torch.dtype, device: torch.device
) -> BudgetedModel:
    """Wrap a folder's engine. ``dtype`` and ``device`` are for its encoder, if it has one."""
    config, generation_config = load_settings(folder)
    encoder = read_encoder(Path(folder), read_manifest(folder), config, dtype, device)
    return wrap_engine(
        engine, report, config=config, generation_config=generation_config, encoder=encoder
    )
