"""Finds the subfolder that a model was loaded from, so that its own tokenizer can go with it.

``from_pretrained(name, subfolder=...)`` keeps only the name. Where a folder or a repository holds
several checkpoints, the model's is the one that has its weights. If its weights are nowhere to be
seen, as after ``cache_dir=``, it may be any checkpoint of the repository.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import safetensors
import torch
from torch import Tensor, nn

from .gguf import is_gguf
from .hub import find_tokenizer

ANY = "*"  # in place of a subfolder: any of those that the hub has
DEEPEST = 3  # levels of subfolders
WEIGHTS = "model*.safetensors", "pytorch_model*.bin"
SAMPLE = 16  # numbers of each matrix that are compared


def find_subfolders(name: str, model: nn.Module) -> tuple[str, ...]:
    """List the subfolders of ``name`` that the model may have come from. The root is ``""``."""
    checkpoints = list(_checkpoints(name)) if name else []
    is_on_hub = bool(name) and not Path(name).is_dir() and not is_gguf(name)
    if not is_on_hub and len({subfolder for subfolder, _ in checkpoints}) < 2:
        return (checkpoints[0][0] if checkpoints else "",)
    matrices = [x for x in model.parameters() if type(x) is nn.Parameter and x.ndim == 2]
    model_samples = {_sample(matrix.detach()) for matrix in matrices if not matrix.is_meta}
    matches = [_count_matches(folder, model_samples) for _, folder in checkpoints]
    best = max((count or 0 for count in matches), default=0)
    if is_on_hub and not best:
        return "", ANY
    # A checkpoint that cannot be read, whose count is None, cannot be ruled out.
    likely = [
        x for (x, _), count in zip(checkpoints, matches, strict=True) if count in (best, None)
    ]
    return tuple(sorted(set(likely)))


def own_tokenizer(name: str, subfolders: Sequence[str]) -> Any:
    """Return the tokenizer in a model's subfolder, or else the root's, or else None."""
    if ANY in subfolders:
        subfolders = _subfolders_on_hub(name) or [""]
    first, *others = (_tokenizer_of(name, subfolder) for subfolder in subfolders)
    if any(_describe(other) != _describe(first) for other in others):
        raise ValueError(
            f"this model may have come from any of the subfolders {list(subfolders)} of {name}, "
            "whose tokenizers differ: give its own as tokenizer="
        )
    return first


def token_texts(name: str, subfolder: str, trust_remote_code: bool = False) -> list[str]:
    """Return the text of each id in a model's tokenizer, or none if that is nowhere to be found.

    The hub is asked only for a tokenizer that is not on disk, since offline that is a long wait.
    """
    find = functools.partial(_tokenizer_of, name, subfolder, trust_remote_code=trust_remote_code)
    tokenizer = find(local_files_only=True) or find()
    if tokenizer is None:
        return []
    ids = [[token] for token in range(len(tokenizer))]
    if tokenizer.is_fast:  # ten times as fast as through transformers
        return tokenizer.backend_tokenizer.decode_batch(ids)
    return tokenizer.batch_decode(ids)


def _subfolders_on_hub(name: str) -> list[str]:
    """List the subfolders of a repository that hold weights; none if the hub cannot be asked."""
    try:
        files = map(PurePosixPath, huggingface_hub.list_repo_files(name))
    except Exception:  # offline, or not a repository; no tokenizer can be fetched from it then
        return []
    weights = (file for file in files if any(map(file.match, WEIGHTS)))
    return sorted({"/".join(file.parent.parts) for file in weights})


def _checkpoints(name: str) -> Iterator[tuple[str, Path]]:
    """Yield the subfolder and the path of each checkpoint in a folder, or in the hub's cache."""
    roots = [Path(name)]
    if not roots[0].is_dir():
        repository = "--".join(["models", *name.split("/")])
        roots = list(Path(huggingface_hub.constants.HF_HUB_CACHE, repository).glob("snapshots/*"))
    for root, depth in itertools.product(roots, range(DEEPEST + 1)):
        for config in root.glob("*/" * depth + "config.json"):
            folder = config.parent
            if any(any(folder.glob(pattern)) for pattern in WEIGHTS):
                yield "/".join(folder.relative_to(root).parts), folder


def _count_matches(folder: Path, model_samples: set[tuple[float, ...]]) -> int | None:
    """Count a checkpoint's matrices that the model has. Return None if it cannot be read."""
    paths = list(folder.glob("model*.safetensors"))  # the other format is a pickle
    found = set()
    try:
        for path in paths:
            with safetensors.safe_open(path, "pt") as file:
                tensors = map(file.get_slice, file.keys())
                found |= {_sample(x) for x in tensors if len(x.get_shape()) == 2}
    except (OSError, safetensors.SafetensorError):
        return None
    return len(found & model_samples) if paths else None


def _sample(matrix: Tensor) -> tuple[float, ...]:
    """Return a matrix's first numbers, rounded so that the type it was loaded in seldom matters."""
    return tuple(matrix[:1][:, :SAMPLE].to(torch.bfloat16).flatten().tolist())


def _tokenizer_of(name: str, subfolder: str, **hub_kwargs: Any) -> Any:
    tokenizer = find_tokenizer(name, subfolder=subfolder, **hub_kwargs) if subfolder else None
    return tokenizer or find_tokenizer(name, **hub_kwargs)


def _describe(tokenizer: Any) -> object:
    if tokenizer is None:
        return None
    return tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.special_tokens_map
