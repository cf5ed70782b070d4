"""Opens what needs torch: an original model, a saved folder, or an export on a GPU."""

import functools
import os
import sys
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from ..api import load, load_onnx, providers_for
from ..backends.torch.kernels import build_kernels_meanwhile
from ..compiler import CompileOptions, Program, analyse
from ..errors import first_line
from ..files import PathLike
from ..generation import unknown_defaults
from ..integrations import gguf, hub
from ..integrations.factory import build_model
from ..integrations.model import BudgetedModel
from ..integrations.processors import SEARCH_SETTINGS, transformers_processor
from ..integrations.tokenizing import TransformersTokenizer
from ..layout.formats.torch_manifest import TorchManifest
from ..progress import IN_LOGS, say, stage
from .loaded import LoadedModel, TokenizerNeed, check_is_decoder
from .options import LoadOptions, checked_manifest, is_compiled_folder


def open_with_torch(name: str, options: LoadOptions, need: TokenizerNeed) -> LoadedModel:
    if options.threads is not None:
        raise ValueError("threads is for an export on a CPU: use torch.set_num_threads")
    if need is TokenizerNeed.OPTIONAL:
        theirs = hub.find_tokenizer(name, options.trust_remote_code)
    else:
        theirs = _required_tokenizer(name, options)
    tokenizer = None if theirs is None else TransformersTokenizer(theirs)
    need.check(tokenizer)

    lm = open_budgeted(name, options)
    config = lm.generation_config.to_diff_dict()
    unknown = unknown_defaults(config)
    unapplied = tuple(setting for setting in unknown if setting in SEARCH_SETTINGS)
    needs_processor = len(unapplied) < len(unknown)
    return LoadedModel(
        engine=lm.engine,
        report=lm.report,
        tokenizer=tokenizer,
        generation_config=config,
        extra_processor=functools.partial(transformers_processor, lm) if needs_processor else None,
        unapplied_settings=unapplied,
    )


def open_budgeted(
    name: str, options: LoadOptions, *, repack: bool = True, with_encoder: bool = False
) -> BudgetedModel:
    """Open a compiled folder, or load an original model and compile it.

    ``repack`` copies the weights into faster layouts; the original's own are freed on return.
    ``with_encoder`` also accepts an encoder-decoder, or a model with no class for text alone.
    """
    if is_compiled_folder(name):
        return _open_compiled_folder(name, options)
    compile_options = CompileOptions.checked(**options.compile_options)  # before time is spent
    if gguf.is_gguf(name):
        if options.tensor_parallel:
            raise ValueError(f"{name} is a GGUF file, and cannot be read in parts")
        bits = gguf.weight_bits_for(name, compile_options.weight_bits, options.dtype)
        compile_options = replace(compile_options, weight_bits=bits)
    if options.tensor_parallel:
        return _compile_shard(name, options, compile_options)
    build_kernels_meanwhile(compile_options.backend, checked_device(options.device))
    program = analyse_original(name, options, with_encoder=with_encoder)
    with stage("Inserting the cache and verifying"):
        return build_model(
            program, compile_options, repack, trust_remote_code=options.trust_remote_code
        )


def analyse_original(name: str, options: LoadOptions, *, with_encoder: bool = False) -> Program:
    model = load_original(name, options, with_encoder=with_encoder)
    with stage("Capturing the graph"):
        return analyse(model)


def load_original(
    name: str, options: LoadOptions, *, with_encoder: bool = False
) -> torch.nn.Module:
    """Load a transformers model from the hub or from its folder, onto the options' device."""
    device = checked_device(options.device)
    if is_compiled_folder(name):
        raise ValueError(f"{name} is a saved or exported folder, but this needs the original model")
    if os.path.isdir(name) and not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if IN_LOGS.get():
        say(f"Loading {name} ...")  # transformers shows a download's progress itself
    model = hub.load_model(name, _dtype(options), options.trust_remote_code, with_encoder)
    return model.to(device)


def check_in_transformers(folder: PathLike, chat: list[dict[str, str]] | None) -> None:
    """Raise unless transformers reads a folder's settings, and its template renders ``chat``."""
    hub.load_settings(folder)
    if chat is None or not os.path.exists(os.path.join(folder, "tokenizer_config.json")):
        return
    tokenizer = hub.load_tokenizer(str(folder))
    try:
        if tokenizer.chat_template is not None:
            tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    except Exception as error:
        raise ValueError(f"the chat template of {folder} fails: {first_line(error)}") from error


def checked_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"the device {name} (--device {name}) cannot be used: {error}") from error


def _dtype(options: LoadOptions) -> torch.dtype:
    dtype = getattr(torch, options.dtype or "float32", None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must name a type, such as 'bfloat16', not {options.dtype!r}")
    return dtype


def _required_tokenizer(name: str, options: LoadOptions) -> Any:
    try:
        return hub.load_tokenizer(name, options.trust_remote_code)
    except ValueError:
        # If the model is missing or unfit too, that is the better thing to say.
        if is_compiled_folder(name):
            check_is_decoder(_open_compiled_folder(name, options).engine)
        else:
            load_original(name, options)
        raise


def _open_compiled_folder(folder: str, options: LoadOptions) -> BudgetedModel:
    manifest = checked_manifest(folder, options)
    device = checked_device(options.device)
    if isinstance(manifest, TorchManifest):
        backend = options.compile_options.get("backend")
        return load(folder, device, backend, options.trust_native)
    return load_onnx(folder, providers_for(device), options.modified)


def _compile_shard(name: str, options: LoadOptions, settings: CompileOptions) -> BudgetedModel:
    """Compile this rank's share of a model, of whose checkpoint it reads only that share."""
    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, checked_device(options.device).type)
    model = hub.load_meta_model(name, _dtype(options), options.trust_remote_code)
    with stage(f"Capturing the graph, and reading a share of {name} on each rank"):
        lm = build_model(
            analyse(model, mesh), settings, repack=True, trust_remote_code=options.trust_remote_code
        )
    for note in lm.report.notes:
        say(note)
    return lm
