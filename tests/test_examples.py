"""The examples, and the package as a user installs it."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile import Plan
from . import models

ROOT = Path(__file__).parents[1]
PLUGIN = Path("cli/optimum_plugin/register_sh_compile.py")  # installed into optimum
PROMPT = "The ferry crossed the river six times a day, and it had done so for years. " * 2
# Runs the commands of several Python programs in one process, which imports torch only once.
RUN_IN_TURN = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
"""


@pytest.fixture
def example(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [str(name), *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name)), capsys.readouterr().out

    return run


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.filterwarnings("ignore:the sequence is longer")
def test_quickstart(example, folder_model):
    names, out = example("quickstart.py", folder_model, "eager")
    assert names["cache"].seen == [names["story"].shape[1]]
    assert "2 attention sites" in out and "Why did the river rise?" in out


def test_own_policy(example):
    names, _ = example("own_policy.py")
    assert set(range(192, 200)) < set(names["cache"].positions(0)[0, 0].tolist())


def test_graph_tests(example, tmp_path):
    script = tmp_path / "graph_tests.py"
    shutil.copy(ROOT / "examples" / "graph_tests.py", script)
    with pytest.raises(AssertionError, match="no snapshot"):
        example(script)
    example(script, "--renew")
    assert "causal=True, window=16" in example(script)[1]
    script.write_text(script.read_text().replace("WINDOW = 16", "WINDOW = 17"))
    with pytest.raises(AssertionError, match="the graph has changed"):
        example(script)


def test_harness(example, folder_model, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    scores = re.findall(r"([\d.]+) bits per byte", example("harness.py", folder_model, 128)[1])
    full, budgeted = map(float, scores)
    assert full != budgeted == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize("name", ["gemma2", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_onnx_only(name, tmp_path):
    model = models.save_tiny(tmp_path / "model", name)
    tokenizer = models.byte_tokenizer()
    stores = 2 if name == "gemma2" else model.config.layer_types.count("full_attention")
    lm = sh_compile.transform(model, Plan([[24, 32]] * stores, 4), backend="eager")
    sh_compile.export_onnx(lm, tmp_path / "export", tokenizer)
    ids = tokenizer.encode(PROMPT)
    new = lm.generate(torch.tensor([ids]), max_new_tokens=20)[0, len(ids) :]

    ban = "import runpy, sys; sys.modules.update(torch=None, transformers=None, sh_compile=None)"
    script = f"{ban}; runpy.run_path({str(ROOT / 'examples' / 'onnx_only.py')!r})"
    out = run(sys.executable, "-X", "utf8", "-c", script, tmp_path / "export", PROMPT, 20)
    assert out.splitlines() == f"{tokenizer.decode(new, skip_special_tokens=True)}\n".splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_node(name, tmp_path):
    model = models.save_tiny(tmp_path / "model", name)
    lm = sh_compile.transform(model, 32, kv_bits=8 if name == "lfm2" else None, backend="eager")
    sh_compile.export_onnx(lm, tmp_path / "export", models.byte_tokenizer())
    program = shutil.copytree(ROOT / "examples" / "node", tmp_path / "node")
    run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", cwd=program)
    out = run("node", program / "generate.mjs", tmp_path / "export", PROMPT, 20)
    expected = sh_compile.Session(tmp_path / "export").generate(PROMPT, 20)
    assert out.splitlines() == f"{expected}\n".splitlines()


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_outside_the_checkout(source, folder_model, tmp_path):
    copy = tmp_path / "source"
    target = tmp_path / "installed"
    for name in ("sh_compile", "passes"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":  # built from the sdist
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", copy)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            run(*git, *command)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, package)
    shutil.rmtree(copy)
    for folder, home in (("sh_compile", "sh_compile"), ("passes", "sh_compile/passes")):
        files = {p.relative_to(ROOT / folder) for p in (ROOT / folder).rglob("*.py")}
        assert [f for f in files if not (target / home / f).exists()] in ([], [PLUGIN])
    assert not (target / "passes").exists()

    # Without site (-S), the dependencies are found, but not the checkout's editable install.
    paths = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    python = [sys.executable, "-S"]
    outside = {"env": os.environ | {"PYTHONPATH": paths}}
    settings = [folder_model, "--budget", "32", "--backend", "eager"]
    program = target / "bin" / "sh-compile"
    writers = {}
    if source == "wheel":
        optimum = Path(sys.executable).with_name("optimum-cli")
        writers[tmp_path / "export"] = [optimum, "export", "sh-compile", *settings[:3]]
    writers[tmp_path / "saved"] = [program, "save", *settings]
    commands = [[*command, "-o", folder] for folder, command in writers.items()]
    run(*python, "-c", RUN_IN_TURN, json.dumps(commands, default=str), cwd=tmp_path, **outside)
    folders = [path.rename(tmp_path / f"moved-{path.name}") for path in writers]
    generate = [*python, program, "generate", "--prompt", PROMPT, "--max-new-tokens", 8]
    (text,) = {run(*generate, folder, cwd=tmp_path, **outside) for folder in folders}
    assert text.strip()
