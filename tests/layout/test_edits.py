"""A folder's tokenizer and settings: saved anew, damaged, edited on purpose, and overwritten."""

import json
import shutil

import pytest

import sh_compile
from sh_compile.cli import main
from sh_compile.integrations import hub
from .. import models
from ..promises import random_ids

CHAT = [{"role": "user", "content": "Ça va?"}]
TEMPLATE = "chat_template.jinja"
EDITED = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits") / "saved"
    models.transformed("rotary").save_pretrained(folder, models.byte_tokenizer())
    return folder


@pytest.fixture(params=["this release", "without value checksums"])
def folder(request, written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "saved")
    if request.param != "this release":
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["value_checksums"], manifest["checksum"]
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def prompt_of(folder):
    tokenizer = hub.load_tokenizer(str(folder))
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)


def compact(text):
    return json.dumps(json.loads(text), separators=(",", ":")) if text[:2] == "{\n" else text + "\n"


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "other spacing": lambda text: compact(text).encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_that_say_the_same_still_open(folder, written, how):
    names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    for path in (folder / name for name in (*names, TEMPLATE)):
        path.write_bytes(SAVED_AS[how](path.read_text("utf-8")))
    assert sh_compile.load(folder).generation_config == sh_compile.load(written).generation_config
    assert prompt_of(folder) == prompt_of(written)
    assert sh_compile.accept_edits(folder) == {}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (TEMPLATE, EDITED, "is not as it was written"),
        (TEMPLATE, None, "is missing"),
        ("generation_config.json", '{"max_new_tokens": 3}', "is not as it was written"),
        ("special_tokens_map.json", "{}", "has been added"),
    ],
)
def test_a_difference_is_refused_until_it_is_accepted(folder, name, content, cause, capsys):
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name} {cause}.*sh-compile accept {folder}"):
        sh_compile.load(folder)
    assert main(["accept", str(folder)]) == 0 and name in capsys.readouterr().err
    lm = sh_compile.load(folder)
    if name == "generation_config.json":
        assert lm.generate(random_ids(1, 5)).shape == (1, 8)
    if content == EDITED:
        assert prompt_of(folder) == "[Ça va?]"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (TEMPLATE, "{% for %}"),
        ("tokenizer.json", "{}"),
        ("config.json", "[1"),
        ("generation_config.json", '{"max_new_tokens": -1}'),
    ],
)
def test_an_edit_that_does_not_work_is_not_accepted(written, tmp_path, name, content):
    folder = shutil.copytree(written, tmp_path / "saved")
    (folder / name).write_text(content)
    with pytest.raises(ValueError, match="template" if name == TEMPLATE else name):
        sh_compile.accept_edits(folder)
    assert (folder / "manifest.json").read_bytes() == (written / "manifest.json").read_bytes()


def test_to_accept_an_edit_hides_no_damage_to_the_weights(folder):
    (folder / TEMPLATE).write_text(EDITED)
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    sh_compile.accept_edits(folder)
    with pytest.raises(ValueError, match=r"weights\.safetensors is damaged"):
        sh_compile.load(folder)


def test_a_new_folder_drops_no_edit(written, tmp_path):
    folder = shutil.copytree(written, tmp_path / "saved")
    (folder / TEMPLATE).write_text(EDITED)
    lm = models.transformed("rotary")

    def assert_refused():
        for write in (lm.save_pretrained, lambda *given: sh_compile.export_onnx(lm, *given)):
            with pytest.raises(ValueError, match=f"its {TEMPLATE} has been edited"):
                write(folder, models.byte_tokenizer())
        assert (folder / TEMPLATE).read_text() == EDITED

    assert_refused()
    sh_compile.accept_edits(folder)
    assert_refused()
    sh_compile.load(folder).save_pretrained(folder)  # as one does to compile it for this machine
    assert_refused()
