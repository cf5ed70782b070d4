"""Folders that take images or have an encoder, against the original models."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import sh_compile
from sh_compile import cli
from sh_compile.backends.onnx.run.sessions import check_providers
from sh_compile.backends.onnx.subgraphs.export import export_subgraphs
from sh_compile.backends.onnx.subgraphs.run import use_subgraphs
from sh_compile.frontend.hf.encoder import Encoder
from .. import vision
from ..integrations import test_encoder_decoder as encoders
from ..integrations.test_embeddings import GREEDY, seeing
from ..models import transformed
from ..promises import MAX_KL, assert_close, mean_kl, random_ids

WRITERS = {
    "export": sh_compile.export_onnx,
    "saved": lambda lm, *a, **k: lm.save_pretrained(*a, **k),
}


def cases(quick, names):
    """CI takes a vision-language model to one kind of folder, and a seq2seq model to the other."""
    return [
        pytest.param(kind, name, marks=[] if (kind, name) == quick else pytest.mark.slow)
        for kind in WRITERS
        for name in names
    ]


def written(kind, lm, tmp_path, **settings):
    WRITERS[kind](lm, tmp_path / "first", **settings)
    return sh_compile.load(shutil.move(tmp_path / "first", tmp_path / "moved"))


@pytest.mark.filterwarnings("error:the folder will take text alone")
@pytest.mark.parametrize(
    ("kind", "name"),
    cases(("export", "qwen2_5_vl"), ["llava", "smolvlm", "qwen2_5_vl"]),
)
def test_a_folder_takes_images(kind, name, tmp_path):
    model = vision.build(name)
    lm = seeing(name, 40)
    folder = written(kind, lm, tmp_path)
    given = vision.inputs(name)
    shown = given["attention_mask"].bool()
    ours, expected = (m(**given, output_hidden_states=True) for m in (folder, model))
    assert_close(ours.logits[shown], expected.logits[shown])
    assert_close(ours.hidden_states[-1][shown], expected.hidden_states[-1][shown])
    assert torch.equal(*(m.generate(**given, **GREEDY, num_beams=2) for m in (folder, model)))
    long = vision.inputs(name, rows=1, after=100)
    assert mean_kl(folder(**long).logits, lm(**long).logits) <= MAX_KL
    if name == "qwen2_5_vl":  # two images of other shapes, whose windows are uneven
        given["image_grid_thw"] = torch.tensor([[1, 2, 32], [1, 16, 4]])
        assert_close(folder(**given).logits[shown], model(**given).logits[shown])


@pytest.mark.parametrize(("kind", "name"), cases(("saved", "bart"), encoders.CONFIGS))
def test_a_folder_has_its_encoder(kind, name, tmp_path, capsys):
    lm, model = encoders.both(name, budget=24)
    given = encoders.inputs(name)
    folder = written(kind, lm, tmp_path)
    tokens = random_ids(2, 90)
    ours, expected, past = (
        m(**given, decoder_input_ids=tokens).logits for m in (folder, model, lm)
    )
    assert_close(ours[:, :24], expected[:, :24])
    assert mean_kl(ours, past) <= MAX_KL
    alone = {key: x[:1] for key, x in given.items() if key != "attention_mask"}
    for inputs, beams in ((given, 1), (given, 3), (alone, 1)):
        both = (m.generate(**inputs, **encoders.GREEDY, num_beams=beams) for m in (folder, model))
        assert torch.equal(*both)
    if kind == "export":
        assert json.loads((tmp_path / "moved/manifest.json").read_text())["format_version"] == 2
        with pytest.raises(ValueError, match="this is an encoder-decoder"):
            sh_compile.Session(tmp_path / "moved")
    assert cli.main(["generate", str(tmp_path / "moved"), "--prompt", "a"])
    assert "this is an encoder-decoder" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "bart"])
def test_wide_steps_are_compiled_ahead_of_time(name, tmp_path):
    if name == "bart":
        lm, model = encoders.both(name, backend="inductor")
        given = encoders.inputs(name)
    else:
        lm = seeing(name, backend="inductor")
        model = vision.build(name)
        given = vision.inputs(name)
    folder = written("saved", lm, tmp_path)
    assert set(folder.engine.runner.embeddings_runner().variants) == {"single", "batch", "any"}
    for beams in (1, 2):
        assert torch.equal(
            *(m.generate(**given, **GREEDY, num_beams=beams) for m in (folder, model))
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore:ONNX Runtime lacks")
def test_an_encoder_decoder_in_16_bits(dtype, tmp_path):
    model = encoders.original.__wrapped__("bart", None).to(dtype)
    folder = written("export", sh_compile.transform(model, 24, backend="eager"), tmp_path)
    assert model.dtype == dtype
    given = encoders.inputs("bart") | {"decoder_input_ids": random_ids(2, 20)}
    assert_close(folder(**given).logits.float(), model(**given).logits.float(), 0.1)


@pytest.mark.slow
def test_an_example_of_one_image_serves_for_any_number(tmp_path):
    example = vision.inputs("llava", rows=1)
    given = vision.inputs("llava", rows=3)
    folder = written("export", seeing("llava"), tmp_path, example=example)
    assert_close(folder(**given).logits[0], vision.build("llava")(**given).logits[0])


@pytest.mark.slow
def test_a_vision_encoder_that_cannot_be_stored_leaves_a_folder_for_text(tmp_path):
    lm = seeing("gemma3")
    given = vision.inputs("gemma3")
    with pytest.raises(sh_compile.UnsupportedModelError, match="both directions"):
        lm.save_pretrained(tmp_path / "asked", example=given)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="text alone.*both directions"):
        folder = written("saved", lm, tmp_path)
    assert_close(*(m(random_ids(1, 9)).logits for m in (folder, vision.build("gemma3"))))
    with pytest.raises(ValueError, match="pixel_values is not supported"):
        folder(given["input_ids"], pixel_values=given["pixel_values"])
    with pytest.raises(ValueError, match="example is for a model with"):
        transformed("llama").save_pretrained(tmp_path / "plain", example=given)


@pytest.mark.slow
def test_without_torchs_exporter_only_the_text_is_exported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="onnxscript"):
        sh_compile.export_onnx(seeing("llava"), tmp_path / "asked", example=vision.inputs("llava"))
    with pytest.warns(UserWarning, match="text alone.*onnxscript"):
        folder = written("export", seeing("llava"), tmp_path)
    assert_close(*(m(random_ids(1, 9)).logits for m in (folder, vision.build("llava"))))


@pytest.mark.parametrize("name", ["encoder-export", "towers-saved"])
def test_stored_folders_give_the_logits_of_their_originals(name):
    stored = Path(__file__).parents[1] / "stored" / "fronts"
    given = safetensors.torch.load_file(stored / f"{name}.safetensors")
    expected = given.pop("logits")
    assert_close(sh_compile.load(stored / name)(**given).logits, expected)


class Branching(nn.Linear):
    def forward(self, x, factor=1):
        return super().forward(x) * factor * (2 if x.shape[0] % 3 == 0 or x.shape[0] > 7 else 1)


class Toy(Encoder):
    examples = weights = None

    def parts(self):
        return dict(self.model.named_children())

    def results(self, inputs):
        return [self.model["called"](**inputs)]


def test_a_part_refuses_what_was_not_traced(tmp_path):
    model = nn.ModuleDict({"called": Branching(4, 4), "idle": nn.Linear(4, 4)})
    parts = export_subgraphs(tmp_path, encoder := Toy(model), {"x": torch.ones(2, 4), "factor": 5})
    use_subgraphs(encoder, tmp_path, parts, check_providers(None), 1)
    for rows in range(1, 12):
        if rows in (1, 2, 4, 5, 7):
            given = torch.randn(rows, 4), 5
            assert_close(encoder.model["called"](*given), model["called"](*given).detach())
        else:
            with pytest.raises(ValueError, match="on a path that it does not take"):
                encoder.model["called"](torch.ones(rows, 4), 5)
    for name, given, message in [
        ("called", (torch.ones(2, 4), 6), "with another factor"),
        ("called", (torch.ones(2, 5), 5), r"other inputs than x \[2, 5\]"),
        ("idle", (torch.ones(2, 4),), "has no idle"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.model[name](*given)
