"""What a transformed model gives to a folder that is saved or exported from it.

An *engine* runs the compiled model on a cache of fixed size.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from ..backends.bundle import Bundle
from ..backends.torch.runner import TorchRunner
from ..backends.torch.saved.writing import save_folder
from ..compiler import Compiled
from ..distributed.ranks import Ranks
from ..files import PathLike
from ..frontend.hf.encoder import Encoder
from ..passes import pipeline
from ..report import Report
from ..runtime import Engine
from .hub import find_processor, save_settings
from .subfolders import own_tokenizer


class SavingMixin:
    """``save_pretrained`` for a ``BudgetedModel``, which has these attributes."""

    engine: Engine
    report: Report
    compiled: Compiled | None
    ranks: Ranks | None
    input_encoder: Encoder | None
    name_or_path: str
    subfolders: tuple[str, ...] = ("",)  # of `name_or_path`, where the original may have come from
    config: PreTrainedConfig
    generation_config: GenerationConfig

    def save_pretrained(
        self,
        save_directory: PathLike,
        tokenizer: Any = None,
        example: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder for ``sh_compile.load``: the graph, its weights and compiled code.

        ``tokenizer`` and ``example`` are as in ``export_onnx``.
        """
        runner = self.engine.runner
        if not isinstance(runner, TorchRunner):
            raise ValueError("save_pretrained is for the torch back end: copy an export's folder")
        bundle = self.as_bundle(tokenizer, example)
        if self.compiled is not None:  # the weights are copied anyway, so they may be repacked
            graph = pipeline.repack(self.compiled.graph)
            runner = TorchRunner.of(graph, runner.layout, self.compiled.policy, runner.backend)
        save_folder(save_directory, bundle, runner)

    def as_bundle(self, tokenizer: Any, example: Mapping[str, Any] | None = None) -> Bundle:
        """Gather all that a folder holds beside the graph. The tokenizer defaults to the hub's."""
        if self.ranks is not None:
            raise ValueError("a sharded model cannot be exported or saved: transform it whole")
        self.engine.watch.check_fully()
        if example is not None and self.input_encoder is None:
            raise ValueError("example is for a model with a vision, audio or text encoder")
        if example is not None and not isinstance(example, Mapping):
            raise ValueError("example must be what a processor returns: tensors by name")
        processor = None
        if self.input_encoder is not None:
            processor = find_processor(self.name_or_path, self.subfolders[0])
        tokenizer = tokenizer or own_tokenizer(self.name_or_path, self.subfolders)
        generation_config = self.generation_config
        others = [x for x in (self.config, processor, tokenizer) if x is not None]

        def add_files(folder: Path) -> None:  # it must not keep the model alive
            save_settings(folder, generation_config, *others)

        return Bundle(
            name=self.name_or_path,
            engine=self.engine,
            report=self.report,
            add_files=add_files,
            encoder=self.input_encoder,
            example=dict(example) if example else None,
        )
