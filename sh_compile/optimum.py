"""An exported model behind optimum's ``from_pretrained`` and ``save_pretrained``."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError

from .api import build_and_export, load_onnx, transform
from .errors import first_line, import_extra
from .files import PathLike, atomic_folder, restore_folder
from .integrations.hub import find_tokenizer, load_model, save_settings
from .integrations.model import BudgetedModel
from .layout.formats.folders import check_keeps_edits, check_replaceable
from .layout.formats.manifest import MANIFEST
from .layout.formats.onnx_manifest import OnnxManifest

import_extra("optimum.modeling_base", "optimum")
import_extra("onnxruntime", "onnx")

from optimum.modeling_base import OptimizedModel  # noqa: E402

__all__ = ["ShCompileModelForCausalLM"]

HUB_ARGUMENTS = "revision", "cache_dir", "force_download", "local_files_only", "token"


class ShCompileModelForCausalLM(OptimizedModel):
    """An optimum model that delegates to ``self.model``, the result of ``load_onnx``."""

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
        """Open an export, or with ``export`` make one, with ``transform``'s settings.

        ``model_id`` is a folder or a hub id, and the hub's own arguments apply to it.
        """
        hub = {name: settings.pop(name) for name in HUB_ARGUMENTS if name in settings}
        subfolder = settings.pop("subfolder", None) or ""
        if not export:
            if settings:
                raise ValueError(f"{', '.join(settings)} can be set only with export=True")
            return cls(Path(_fetch_export(model_id, subfolder, hub), subfolder), providers)
        scratch = tempfile.TemporaryDirectory()
        hub = hub | {"subfolder": subfolder}
        per_channel = settings.pop("per_channel", False)

        def transformed() -> BudgetedModel:
            model = load_model(str(model_id), dtype, trust_remote_code, **hub)
            return transform(model, backend="eager", **settings)

        build_and_export(
            transformed,
            scratch.name,
            find_tokenizer(str(model_id), trust_remote_code, **hub),
            per_channel=per_channel,
        )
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
            manifest = OnnxManifest.read(self._folder)
            manifest.check_files(self._folder)  # or damage would get new checksums
            for name in manifest.files:
                (scratch / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self._folder / name, scratch / name)
            save_settings(scratch, self.model.generation_config)
            manifest.complete(scratch, check_keeps_edits(save_directory, scratch, self._folder))


def _fetch_export(model_id: PathLike, subfolder: str, hub: dict[str, Any]) -> PathLike:
    """Return the local folder of an export, downloading it if it is on the hub.

    The manifest is fetched first, so that nothing is downloaded of a model that is no export.
    """
    restore_folder(model_id)
    if Path(model_id).exists():
        return model_id
    try:
        path = hf_hub_download(str(model_id), MANIFEST, subfolder=subfolder, **hub)
        names = [
            PurePosixPath(subfolder, name)
            for name in (MANIFEST, *OnnxManifest.read_file(path).files)
        ]
        return snapshot_download(str(model_id), allow_patterns=list(map(str, names)), **hub)
    except (OSError, HFValidationError) as error:
        raise ValueError(
            f"{model_id} is neither a folder nor an export that the hub serves "
            f"({first_line(error)}). To export a model, give export=True."
        ) from error
