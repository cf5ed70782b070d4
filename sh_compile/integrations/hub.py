"""Loads transformers' models, tokenizers and configs, from the Hugging Face Hub or a folder.

A ``load_`` function raises a ValueError that names the cause, and a ``find_`` function returns
None. ``hub_kwargs`` go to ``from_pretrained``: ``revision``, ``token`` and so on.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from ..errors import first_line
from ..files import PathLike, parse_json
from ..frontend.hf.checkpoint import without_weights
from ..layout.formats.editable import without_marks
from . import gguf

AUTO_CLASSES_WITH_ENCODER = (
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
)


def _cause(name: str, error: Exception) -> str:
    """Describe why loading failed. Unlike transformers, name the file if one is not valid JSON."""
    try:
        for path in sorted(Path(name).glob("*.json")):
            parse_json(path)
    except ValueError as named:
        return str(named)
    return first_line(error)


def cannot_load(name: str, error: Exception) -> ValueError:
    """Return the error to raise when transformers cannot load a model, with its likely cause."""
    if "trust_remote_code" in str(error):
        cause = "it runs code of its own; pass --trust-remote-code if you trust that code"
    elif not os.path.isdir(name) and isinstance(error, OSError) and "safetensors" not in str(error):
        cause = f"it is neither a folder nor a model that the hub serves ({first_line(error)})"
    else:
        cause = _cause(name, error)
    return ValueError(f"cannot load the model {name}: {cause}")


def load_model(
    name: str,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    with_encoder: bool = False,
    **hub_kwargs: Any,
) -> PreTrainedModel:
    """Load a causal LM from safetensors or GGUF, and refuse a checkpoint that lacks a weight.

    ``with_encoder`` also accepts an encoder-decoder, or a vision-language model that has no class
    for text alone.
    """
    place, in_file = gguf.source_of(name)
    if in_file:
        hub_kwargs |= in_file | gguf.as_floats()
    try:
        auto_class = AutoModelForCausalLM
        if with_encoder and not in_file:
            auto_class = _auto_class(name, trust_remote_code)
        model, info = auto_class.from_pretrained(
            place,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            use_safetensors=True,  # the other formats are pickles
            output_loading_info=True,
            **hub_kwargs,
        )
    except Exception as error:
        raise cannot_load(name, error) from error
    missing = sorted(info["missing_keys"])
    if missing:  # transformers would fill them with noise
        raise ValueError(f"cannot load the model {name}: its checkpoint lacks {missing[0]}")
    if in_file:  # so that its tokenizer is found again
        model.name_or_path = model.config.name_or_path = name
    return model


def _auto_class(name: str, trust_remote_code: bool) -> Any:
    """Return the first of transformers' ``AutoModelFor...`` classes that knows the model."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    auto_classes = [getattr(transformers, auto_name) for auto_name in AUTO_CLASSES_WITH_ENCODER]
    if not config.is_encoder_decoder:
        auto_classes.insert(0, AutoModelForCausalLM)
    for auto_class in auto_classes:
        if type(config) in auto_class._model_mapping:
            return auto_class
    return AutoModelForCausalLM  # which runs a model's own code, or says why it cannot load it


def load_meta_model(
    name: str, dtype: torch.dtype, trust_remote_code: bool = False
) -> PreTrainedModel:
    """Build a model on the meta device. ``transform(mesh=...)`` then reads each rank's weights."""
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        build = functools.partial(
            AutoModelForCausalLM.from_config,
            config,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
        )
        model = without_weights(build)
    except Exception as error:
        raise cannot_load(name, error) from error
    with contextlib.suppress(OSError):  # not every model has one
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def load_tokenizer(
    name: str, trust_remote_code: bool = False, **hub_kwargs: Any
) -> PreTrainedTokenizerBase:
    """Load a model's tokenizer, and refuse the empty one that transformers makes without files."""
    place, in_file = gguf.source_of(name)
    try:
        with without_marks(place) as plain:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                plain, trust_remote_code=trust_remote_code, **in_file, **hub_kwargs
            )
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {name}: {_cause(name, error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # made up from the config alone
        raise ValueError(f"cannot load the tokenizer of {name}: it has no tokenizer files")
    return tokenizer


def find_tokenizer(
    name: str, trust_remote_code: bool = False, **hub_kwargs: Any
) -> PreTrainedTokenizerBase | None:
    """Return a model's tokenizer, or None if ``name`` is empty or has none that loads."""
    try:
        return load_tokenizer(name, trust_remote_code, **hub_kwargs) if name else None
    except ValueError:
        return None


def find_processor(name: str, subfolder: str = "") -> ProcessorMixin | None:
    """Return a multimodal model's processor, which holds its tokenizer too, or else None."""
    with contextlib.suppress(Exception), without_marks(name) as plain:
        processor = transformers.AutoProcessor.from_pretrained(
            plain, subfolder=subfolder, trust_remote_code=False
        )
        return processor if isinstance(processor, ProcessorMixin) else None
    return find_processor(name) if subfolder else None


def save_settings(
    folder: Path,
    generation_config: GenerationConfig,
    *others: PreTrainedConfig | PreTrainedTokenizerBase | ProcessorMixin,
) -> None:
    """Write the generation config, and the model's config, tokenizer or processor, to a folder."""
    # Not save_pretrained, which refuses settings that generate itself only warns about.
    generation_config.to_json_file(folder / "generation_config.json")
    for other in others:
        other.save_pretrained(folder)


def load_settings(folder: PathLike) -> tuple[PreTrainedConfig, GenerationConfig]:
    """Read a folder's config and generation config. No code that the config names is run."""
    path = Path(folder, "config.json")
    config_classes = transformers.CONFIG_MAPPING
    model_type = parse_json(path).get("model_type")
    try:
        with without_marks(folder) as plain:
            config = PreTrainedConfig()
            if model_type in config_classes:
                config = config_classes[model_type].from_json_file(Path(plain, path.name))
            config.name_or_path = str(folder)
            path = Path(folder, "generation_config.json")  # which any error from here on names
            return config, GenerationConfig.from_pretrained(plain)
    except Exception as error:
        raise ValueError(f"{path} is damaged: {first_line(error)}") from error
