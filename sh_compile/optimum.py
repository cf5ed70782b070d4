"""An exported model behind optimum's ``from_pretrained`` and ``save_pretrained``."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .api import export_onnx, load_onnx, transform
from .errors import import_extra
from .files import PathLike, atomic_folder
from .integrations import loading
from .layout.formats.manifest import MANIFEST, Manifest, check_replaceable

import_extra("optimum.modeling_base", "optimum")
import_extra("onnxruntime", "onnx")

from optimum.modeling_base import OptimizedModel  # noqa: E402

__all__ = ["ShCompileModelForCausalLM"]


class ShCompileModelForCausalLM(OptimizedModel):
    """Wraps the result of ``load_onnx``, which is ``self.model``, and answers as it does."""

    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def __init__(self, folder: PathLike, providers: Sequence[Any] | None = None) -> None:
        model = load_onnx(folder, providers)
        super().__init__(model, model.config)
        self._folder = Path(folder).resolve()

    @classmethod
    def from_pretrained(
        cls,
        model_id: PathLike,
        export: bool = False,
        *,
        providers: Sequence[Any] | None = None,
        dtype: torch.dtype = torch.float32,
        trust_remote_code: bool = False,
        **settings: Any,
    ) -> ShCompileModelForCausalLM:
        """Open an exported folder, or with ``export`` make one, with ``transform``'s settings."""
        if not export:
            if settings:
                raise ValueError(f"{', '.join(settings)} can be set only with export=True")
            return cls(model_id, providers)
        scratch = tempfile.TemporaryDirectory()
        model = loading.load_model(str(model_id), dtype, trust_remote_code)
        lm = transform(model, backend="eager", repack=True, **settings)
        del model
        export_onnx(lm, scratch.name, loading.find_tokenizer(str(model_id), trust_remote_code))
        exported = cls(scratch.name, providers)
        exported._scratch = scratch  # the folder lives as long as the model
        return exported

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def save_pretrained(
        self, save_directory: PathLike, push_to_hub: bool = False, **kwargs: Any
    ) -> Any:
        self._save_pretrained(save_directory)
        return self.push_to_hub(str(save_directory), **kwargs) if push_to_hub else None

    def _save_pretrained(self, save_directory: PathLike) -> None:
        check_replaceable(save_directory)
        with atomic_folder(save_directory) as scratch:
            for name in (MANIFEST, *Manifest.read(self._folder).files):
                (scratch / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._folder / name, scratch / name)
            loading.save_settings(scratch, self.model.generation_config)
