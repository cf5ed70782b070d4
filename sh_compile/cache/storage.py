"""The saved-cache format: safetensors, with the layout and the model's fingerprint as metadata."""

from __future__ import annotations

import json
from dataclasses import dataclass

import safetensors
import safetensors.torch
from torch import Tensor

from ..files import PathLike, atomic_file, check_format
from .layout import Layout

FORMAT, VERSION = "sh_compile.cache", 1


@dataclass(frozen=True)
class Saved:
    seen: list[int]
    hashes: list[int]
    tensors: dict[str, Tensor]


def save(path: PathLike, saved: Saved, layout: Layout, fingerprint: str) -> None:
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "model": fingerprint,
        "layout": json.dumps(layout.to_json()),
        "seen": json.dumps(saved.seen),
        "hashes": json.dumps(saved.hashes),
    }
    # safetensors takes only tensors that fill their storage.
    tensors = {
        name: x if x.nbytes == x.untyped_storage().nbytes() else x.clone()
        for name, x in saved.tensors.items()
    }
    with atomic_file(path) as scratch:
        safetensors.torch.save_file(tensors, scratch, metadata)


def load(path: PathLike, layout: Layout, fingerprint: str) -> Saved:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata(), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is missing, truncated or not a saved cache: {error}") from error
    check_format(path, metadata, FORMAT, VERSION)
    try:
        theirs, model = Layout.from_json(json.loads(metadata["layout"])), metadata["model"]
        saved = Saved(json.loads(metadata["seen"]), json.loads(metadata["hashes"]), tensors)
        whole = _is_whole(saved, theirs)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be read ({error!r})") from error
    if not whole:
        raise ValueError(f"{path} is damaged: its tensors do not match its header")
    if reason := mismatch(theirs, layout, model == fingerprint):
        raise ValueError(f"{path} was saved with {reason}")
    return saved


def mismatch(theirs: Layout, ours: Layout, same_weights: bool) -> str | None:
    """Why state made for one model and layout is of no use to another, if it is not."""
    if not same_weights or (theirs.stores, theirs.recurrent) != (ours.stores, ours.recurrent):
        return "another model"
    for what, a, b in (
        ("policy", theirs.policy, ours.policy),
        ("budget", theirs.budgets, ours.budgets),
        ("chunk", theirs.chunk, ours.chunk),
        ("kv_bits", theirs.kv_bits, ours.kv_bits),
    ):
        if a != b:
            return f"another {what}: {a}, not {b}"
    return None if theirs == ours else "another budget plan"


def _is_whole(saved: Saved, layout: Layout) -> bool:
    rows = len(saved.seen)
    if len(saved.hashes) != rows or min(saved.seen) < 0:
        return False
    if set(saved.tensors) != {t.name for t in layout.tensors}:
        return False
    for t in layout.tensors:
        tensor = saved.tensors[t.name]
        shape = list(tensor.shape)
        if t not in layout.carried and len(shape) > 2 and max(saved.seen) <= shape[2] < t.shape[1]:
            shape[2] = t.shape[1]  # slots that were never in use are left out
        if shape != [rows, *t.shape] or tensor.dtype != t.torch_dtype:
            return False
    return True
