"""The Triton kernels without a GPU. ``tests/gpu/test_kernels.py`` has the tests that need one.

Triton runs in processes of its own. `make test` installs it apart, where no other test finds it.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sh_compile.kernels import kernels_compute
from sh_compile.ops.formula import evaluate, parse, tabulate_heads
from .triton_cases import FORMULAS

ROOT = Path(__file__).parents[2]
APART = ROOT / "build/triton"
needs_triton = pytest.mark.skipif(
    not (APART / "triton").is_dir() and importlib.util.find_spec("triton") is None,
    reason="needs Triton",
)


def run(module, *arguments, interpret):
    paths = filter(None, [str(APART), os.environ.get("PYTHONPATH")])
    settings = {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", f"tests.kernels.{module}", *arguments]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


@needs_triton
def test_each_feature_equals_aten_in_the_interpreter():
    assert "outliers, prefill" in run("triton_cases", "3", "decode|4 bits|Sciss", interpret=True)


@needs_triton
@pytest.mark.slow
def test_all_cases_and_many_random_ones_equal_aten_in_the_interpreter():
    assert "latents, prefill" in run("triton_cases", "60", interpret=True)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_build_spills_registers(architecture):
    assert f"bfloat16, prefill, {architecture}" in run(
        "triton_builds", architecture, interpret=False
    )


def translates(text):
    formula, per_head = tabulate_heads(parse(text), first=1)
    return kernels_compute(formula, [torch.ones(2, 256), *per_head])


@pytest.mark.parametrize("name", FORMULAS)
def test_soft_caps_and_alibi_translate(name):
    assert translates(FORMULAS[name].replace("SLOPES", "[0.5, 0.25]").replace("HEADS", "[0, 1]"))


@pytest.mark.parametrize(
    "text",
    [
        "add(score, log(float(key)))",
        "add(score, table(0, 0, int(mul(float(key), 0.3))))",
        "add(score, floor_divide(float(key), 0.3))",
        "add(score, float(length))",
    ],
)
def test_a_formula_that_the_kernel_might_round_otherwise_does_not(text):
    assert not translates(text)


def test_a_formula_calls_only_functions_of_tensors():
    with pytest.raises(ValueError, match="cannot call set_num_threads"):
        parse("add(score, set_num_threads(1))")


def test_values_per_head_are_the_same_from_a_table():
    formula = parse("add(mul(score, [0.5, 2.0, 3.0]), table(0, [2, 0, 1]))")
    tables = [torch.randn(3)]
    variables = {"score": torch.randn(3, 5), "head": torch.arange(3)[:, None]}
    tabulated, added = tabulate_heads(formula, first=1)
    assert "[" not in repr(tabulated)
    expected = evaluate(formula, variables, tables, (3, 1))
    assert torch.equal(evaluate(tabulated, variables, tables + added, (3, 1)), expected)
