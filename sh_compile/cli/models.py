"""From the arguments that all commands share to a model."""

import os
import sys
from argparse import Namespace
from typing import Any

import torch
import transformers

from ..api import load_onnx
from ..compiler import Program, Settings, analyse
from ..files import restore_folder
from ..integrations import loading
from ..integrations.model import BudgetedModel
from ..layout.formats.manifest import Manifest
from .display import say, stage

SETTINGS = ("budget", "policy", "kv_bits", "backend", "chunk", "recall")


def settings_of(args: Namespace, **overrides: Any) -> Settings:
    given = {name: getattr(args, name, None) for name in SETTINGS} | overrides
    return Settings.checked(**{name: value for name, value in given.items() if value is not None})


def device_of(args: Namespace) -> torch.device:
    try:
        return torch.empty(0, device=args.device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {args.device} cannot be used: {error}") from error


def dtype_of(args: Namespace) -> torch.dtype:
    return getattr(torch, args.dtype or "float32")


def is_exported(name: str) -> bool:
    return any(os.path.isfile(os.path.join(name, file)) for file in ("manifest.json", "model.onnx"))


def load_model(args: Namespace, name: str | None = None) -> torch.nn.Module:
    name, device = name or args.model, device_of(args)
    if is_exported(name):
        raise ValueError(f"{name} is an exported folder, but this needs the original model")
    if os.path.isdir(name) and not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    say(f"Loading {name} ...")  # transformers shows the download's progress itself
    return loading.load_model(name, dtype_of(args), args.trust_remote_code).to(device)


def load_tokenizer(args: Namespace) -> Any:
    return loading.load_tokenizer(args.model, args.trust_remote_code)


def load_tokenizer_early(args: Namespace) -> Any:
    """Before time is spent on the model. If that is missing too, it is the better thing to say."""
    restore_folder(args.model)
    try:
        return load_tokenizer(args)
    except ValueError:
        load_exported(args) if is_exported(args.model) else load_model(args)
        raise


def load_program(args: Namespace) -> Program:
    model = load_model(args)
    with stage("Capturing the graph"):
        return analyse(model)


def load_transformed(args: Namespace, settings: Settings) -> BudgetedModel:
    """The model is ours alone, so its weights are repacked, and the originals freed on return."""
    program = load_program(args)
    with stage("Inserting the cache and verifying"):
        return BudgetedModel.build(program.repacked(), settings)


def load_exported(args: Namespace) -> BudgetedModel:
    recalls = Manifest.read(args.model).layout.recall is not None
    for name in (*SETTINGS, "dtype", "tensor_parallel"):
        if getattr(args, name, None) not in (None, False) and not (name == "recall" and recalls):
            flag = name.replace("_", "-")
            raise ValueError(
                f"--{flag} does not apply to {args.model}: an export's settings are fixed"
            )
    kind, _, index = args.device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"an exported folder runs on cpu or cuda, not on {args.device}")
    cuda = ("CUDAExecutionProvider", {"device_id": int(index or 0)})
    with stage(f"Loading {args.model}"):
        return load_onnx(args.model, [cuda] if kind == "cuda" else None)


def passage_length(args: Namespace, budget: float, longest: int | None) -> int:
    """``--length``, or else five budgets, if the model allows so many."""
    return args.length or min(filter(None, [round(5 * budget), longest]))
