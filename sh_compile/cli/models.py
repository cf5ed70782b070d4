"""From the arguments that all commands share to a model."""

import os
import sys
from argparse import Namespace
from typing import Any

import torch
import transformers

from ..api import load, load_onnx, providers_for
from ..compiler import CompileOptions, Program, analyse
from ..files import restore_folder
from ..integrations import loading
from ..integrations.model import BudgetedModel
from ..layout.formats.torch_manifest import TorchManifest
from ..progress import say, stage
from . import folders

WRITING = "export", "save"  # the other commands continue a text, and so need a decoder


def settings_of(args: Namespace, **overrides: Any) -> CompileOptions:
    given = {name: getattr(args, name, None) for name in folders.SETTINGS} | overrides
    return CompileOptions.checked(
        **{name: value for name, value in given.items() if value is not None}
    )


def device_of(args: Namespace) -> torch.device:
    try:
        return torch.empty(0, device=args.device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from error


def dtype_of(args: Namespace) -> torch.dtype:
    return getattr(torch, args.dtype or "float32")


def load_model(args: Namespace, name: str | None = None) -> torch.nn.Module:
    name = name or args.model
    device = device_of(args)
    if folders.is_ours(name):
        raise ValueError(f"{name} is a saved or exported folder, but this needs the original model")
    if os.path.isdir(name) and not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    say(f"Loading {name} ...")  # transformers shows the download's progress itself
    whole = args.command in WRITING
    return loading.load_model(name, dtype_of(args), args.trust_remote_code, whole).to(device)


def load_tokenizer(args: Namespace) -> Any:
    return loading.load_tokenizer(args.model, args.trust_remote_code)


def load_tokenizer_early(args: Namespace) -> Any:
    """Before time is spent on the model. If that is missing too, it is the better thing to say."""
    restore_folder(args.model)
    try:
        return load_tokenizer(args)
    except ValueError:
        load_folder(args) if folders.is_ours(args.model) else load_model(args)
        raise


def load_program(args: Namespace) -> Program:
    model = load_model(args)
    with stage("Capturing the graph"):
        return analyse(model)


def load_transformed(
    args: Namespace, settings: CompileOptions, repack: bool = True
) -> BudgetedModel:
    """The model is ours alone, so weights that are repacked are freed on return."""
    program = load_program(args)
    with stage("Inserting the cache and verifying"):
        return BudgetedModel.build(program, settings, repack)


def load_folder(args: Namespace) -> BudgetedModel:
    is_saved = isinstance(folders.checked_manifest(args), TorchManifest)
    device = device_of(args)
    with stage(f"Loading {args.model}"):
        if is_saved:
            lm = load(args.model, device, getattr(args, "backend", None))
        else:
            lm = load_onnx(args.model, providers_for(device), args.modified)
    if args.command not in WRITING:
        lm.engine.check_is_decoder()
    return lm


def passage_length(args: Namespace, budget: float, longest: int | None) -> int:
    """``--length``, or else five budgets, if the model allows so many."""
    return args.length or min(filter(None, [round(5 * budget), longest]))
