"""Models, tokenizers and settings, from the hub or a folder."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ..errors import first_line
from ..files import PathLike, parse_json
from ..frontend.hf.checkpoint import without_weights
from ..layout.formats.editable import without_marks

TASKS = "ImageTextToText", "Seq2SeqLM", "SpeechSeq2Seq"


def _cause(name: str, error: Exception) -> str:
    """The libraries do not say which of a folder's files is not JSON."""
    try:
        for path in sorted(Path(name).glob("*.json")):
            parse_json(path)
    except ValueError as named:
        return str(named)
    return first_line(error)


def cannot_load(name: str, error: Exception) -> ValueError:
    if "trust_remote_code" in str(error):
        cause = "it runs code of its own; pass --trust-remote-code if you trust that code"
    elif not os.path.isdir(name) and isinstance(error, OSError) and "safetensors" not in str(error):
        cause = f"it is neither a folder nor a model that the hub serves ({first_line(error)})"
    else:
        cause = _cause(name, error)
    return ValueError(f"cannot load the model {name}: {cause}")


def load_model(
    name: str, dtype: torch.dtype, trust_remote_code: bool = False, whole: bool = False, **hub: Any
) -> PreTrainedModel:
    """With ``whole``, a model that has an encoder, or has no class for text alone, comes whole."""
    try:
        kind = _kind_of(name, trust_remote_code) if whole else AutoModelForCausalLM
        model, info = kind.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            use_safetensors=True,  # the other formats are pickles
            output_loading_info=True,
            **hub,
        )
    except Exception as error:
        raise cannot_load(name, error) from error
    if missing := sorted(info["missing_keys"]):  # transformers would fill them with noise
        raise ValueError(f"cannot load the model {name}: its checkpoint lacks {missing[0]}")
    return model


def _kind_of(name: str, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    kinds = [AutoModelForCausalLM] * (not config.is_encoder_decoder)
    kinds += [getattr(transformers, f"AutoModelFor{task}") for task in TASKS]
    return next((k for k in kinds if type(config) in k._model_mapping), AutoModelForCausalLM)


def load_meta_model(
    name: str, dtype: torch.dtype, trust_remote_code: bool = False
) -> PreTrainedModel:
    """A model without its weights, from which ``transform(mesh=...)`` reads each rank's share."""
    trust = {"trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        build = functools.partial(AutoModelForCausalLM.from_config, config, dtype=dtype, **trust)
        model = without_weights(build)
    except Exception as error:
        raise cannot_load(name, error) from error
    with contextlib.suppress(OSError):  # not every model has one
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def load_tokenizer(name: str, trust_remote_code: bool = False, **hub: Any) -> Any:
    try:
        with without_marks(name) as plain:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                plain, trust_remote_code=trust_remote_code, **hub
            )
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {name}: {_cause(name, error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up from the config alone
        raise ValueError(f"cannot load the tokenizer of {name}: it has no tokenizer files")
    return tokenizer


def find_tokenizer(name: str, trust_remote_code: bool = False, **hub: Any) -> Any:
    """The tokenizer that goes with a model, or None for a model that came from nowhere."""
    try:
        return load_tokenizer(name, trust_remote_code, **hub) if name else None
    except ValueError:
        return None


def find_processor(name: str) -> Any:
    """The same for a processor, which holds the tokenizer too."""
    with contextlib.suppress(Exception), without_marks(name) as plain:
        processor = transformers.AutoProcessor.from_pretrained(plain, trust_remote_code=False)
        return processor if isinstance(processor, transformers.ProcessorMixin) else None
    return None


def save_settings(folder: Path, generation_config: GenerationConfig, *others: Any) -> None:
    # Not save_pretrained, which refuses settings that generate itself only warns about.
    generation_config.to_json_file(folder / "generation_config.json")
    for other in others:
        other.save_pretrained(folder)


def load_settings(folder: PathLike) -> tuple[PreTrainedConfig, GenerationConfig]:
    """What ``save_settings`` wrote. No code that the config names is run."""
    path = Path(folder, "config.json")
    known = transformers.CONFIG_MAPPING
    kind = parse_json(path).get("model_type")
    try:
        with without_marks(folder) as plain:
            config = PreTrainedConfig()
            if kind in known:
                config = known[kind].from_json_file(Path(plain, path.name))
            config.name_or_path = str(folder)
            path = Path(folder, "generation_config.json")
            return config, GenerationConfig.from_pretrained(plain)
    except Exception as error:
        raise ValueError(f"{path} is damaged: {first_line(error)}") from error
