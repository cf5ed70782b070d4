"""A model that was loaded with ``subfolder=`` is saved with its own tokenizer."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import sh_compile
from sh_compile.integrations.hub import find_tokenizer
from sh_compile.integrations.subfolders import find_subfolders, own_tokenizer
from .. import models


@pytest.fixture
def root(folder_model, tmp_path):
    """Its subfolder has other weights of the same shapes, and another template."""
    root = shutil.copytree(folder_model, tmp_path / "root")
    model = models.pretrained(root)
    model.get_input_embeddings().weight.add_(1)
    model.save_pretrained(root / "tuned" / "chat")
    tokenizer = models.byte_tokenizer()
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(root / "tuned" / "chat")
    return root


def template_of(root, subfolder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(root, subfolder=subfolder, dtype=dtype)
    return own_tokenizer(str(root), find_subfolders(str(root), model)).chat_template


def test_the_weights_tell_which_tokenizer_is_the_models(root):
    assert template_of(root, "") == models.byte_tokenizer().chat_template
    assert template_of(root, "tuned/chat", torch.bfloat16) == "its own"
    for path in (root / "tuned" / "chat").glob("tokenizer*"):
        path.unlink()
    assert template_of(root, "tuned/chat") == template_of(root, "")


def test_equal_weights_with_different_tokenizers_are_refused(root):
    shutil.copytree(root / "tuned" / "chat", root / "copy")
    assert template_of(root, "copy") == "its own"
    (root / "copy" / "chat_template.jinja").write_text("another")
    with pytest.raises(ValueError, match="give its own as tokenizer="):
        template_of(root, "copy")


def test_a_model_from_another_cache_dir_gets_no_strangers_tokenizer(root, monkeypatch):
    """The hub is played by the folder. Its default cache does not have the repository."""
    files = [path.relative_to(root).as_posix() for path in root.rglob("*")]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: files)
    monkeypatch.setattr(
        "sh_compile.integrations.subfolders.find_tokenizer",
        lambda name, **where: find_tokenizer(str(root), **where),
    )
    subfolders = find_subfolders("some/repository", models.pretrained(root / "tuned" / "chat"))
    with pytest.raises(ValueError, match="give its own as tokenizer="):
        own_tokenizer("some/repository", subfolders)
    files.remove("model.safetensors")
    assert own_tokenizer("some/repository", subfolders).chat_template == "its own"


@pytest.mark.slow
def test_an_export_has_the_subfolders_template(root, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(root, subfolder="tuned/chat")
    sh_compile.export_onnx(sh_compile.transform(model, 24, backend="eager"), tmp_path / "export")
    assert (tmp_path / "export" / "chat_template.jinja").read_text() == "its own"
