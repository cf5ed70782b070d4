"""The one way in which a name or a folder becomes a ``LoadedModel``."""

import importlib.util
from pathlib import Path

from ..errors import check_count, import_extra
from ..files import PathLike, parse_json
from ..generation import GENERATION_CONFIG, TOKENIZER, Tokenizer, unknown_defaults
from ..layout.formats.editable import without_marks
from ..layout.formats.onnx_manifest import OnnxManifest
from ..memory import release_freed_memory
from ..progress import stage
from ..runtime import Device
from .loaded import LoadedModel, TokenizerNeed
from .options import LoadOptions, checked_manifest, is_compiled_folder


def open_model(
    name: PathLike, options: LoadOptions, need: TokenizerNeed = TokenizerNeed.OPTIONAL
) -> LoadedModel:
    """Open a hub id, a model's folder, a saved folder or an export. An original is compiled."""
    name = str(name)
    if options.threads is not None:
        check_count("threads", options.threads)
    reason = _why_torch_is_needed(name, options, need)
    if reason is None:
        model = _open_export(name, options, need)
    elif importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        from .with_torch import open_with_torch  # which takes seconds to import

        model = open_with_torch(name, options, need)
    else:
        raise ValueError(f"{name} needs torch and transformers to run: {reason}")
    release_freed_memory()
    return model


def _why_torch_is_needed(name: str, options: LoadOptions, need: TokenizerNeed) -> str | None:
    if not is_compiled_folder(name):
        return "it is not an exported folder"
    manifest = checked_manifest(name, options)
    if not isinstance(manifest, OnnxManifest):
        return "it is a saved folder, not an export"
    if options.device != "cpu":
        return f"torch holds the cache on {options.device}"
    if options.trust_remote_code:
        return "its own code is to be run"
    if TOKENIZER not in manifest.files and need is not TokenizerNeed.OPTIONAL:
        return f"it has no {TOKENIZER}"
    config = parse_json(Path(name, GENERATION_CONFIG))
    unknown = unknown_defaults(config) if isinstance(config, dict) else []
    if unknown:
        return f"its {GENERATION_CONFIG} sets {', '.join(unknown)}"
    return None


def _open_export(folder: str, options: LoadOptions, need: TokenizerNeed) -> LoadedModel:
    """Open an export in ONNX Runtime on the CPU, with its cache in numpy."""
    import_extra("onnxruntime", "onnx")
    from ..backends.onnx.run.runner import open_folder
    from ..backends.onnx.run.sessions import check_providers, default_threads

    threads = options.threads or default_threads()
    with stage(f"Loading {folder}"):
        engine, report = open_folder(
            folder, check_providers(None), Device(), threads, options.modified
        )
    with without_marks(folder) as plain:
        tokenizer = Tokenizer.read(plain) if Path(plain, TOKENIZER).exists() else None
    need.check(tokenizer)
    return LoadedModel(engine, report, tokenizer, parse_json(Path(folder, GENERATION_CONFIG)))
