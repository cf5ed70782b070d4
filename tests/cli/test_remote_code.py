"""A tokenizer's own code runs only when it is asked for, and then for recall too."""

import json

import pytest

from sh_compile.cli import main
from sh_compile.compiler import Program
from .. import models

OWN_TOKEN = "own token?"
OWN_CODE = f"""
from transformers import PreTrainedTokenizerFast


class OwnTokenizer(PreTrainedTokenizerFast):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.add_tokens([{OWN_TOKEN!r}])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    folder = tmp_path / "model"
    models.save_tiny(folder)
    (folder / "own.py").write_text(OWN_CODE)
    config = folder / "tokenizer_config.json"
    own = {"auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    return folder


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("command", ["inspect", "generate --prompt a --max-new-tokens 1"])
def test_recall_reads_the_tokenizer_as_the_command_does(folder, monkeypatch, command, is_trusted):
    texts = []
    build = Program.build

    def reading_texts(self, settings, token_texts, repack):  # as a model with retrieval heads does
        texts.extend(token_texts())
        return build(self, settings, token_texts, repack)

    monkeypatch.setattr(Program, "build", reading_texts)
    options = ["--budget", "32", *(["--trust-remote-code"] if is_trusted else [])]
    if command != "inspect":
        options += ["--backend", "eager"]
    assert main([*command.split(), str(folder), *options]) == 0
    assert "?" in texts
    assert (OWN_TOKEN in texts) == is_trusted
