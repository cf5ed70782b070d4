"""The native kernels against their ATen bodies."""

import os
import platform
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import sh_compile
from sh_compile import kernels
from sh_compile.backends.torch import kernels as loading
from sh_compile.backends.torch.inductor import cpp_compiler
from sh_compile.backends.torch.saved import native, tracing
from sh_compile.kernels.operands import attend_in_aten
from sh_compile.kernels.operators import FUSED_ATTENTION, NATIVE_LINEAR, NATIVE_STORE, NATIVE_TAKE
from sh_compile.layout.formats.torch_manifest import NATIVE
from sh_compile.ops.formula import parse
from sh_compile.ops.quantize import encode
from sh_compile.ops.quantized_weights import pack, quantize_matrix
from . import cases
from .triton_cases import AttentionCase, attention_operands

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


@pytest.fixture(autouse=True)
def _loaded():
    loading.load_kernels()
    assert cases.has_kernels()


@pytest.mark.parametrize("check", cases.CHECKS)
def test_random_shapes(check):
    for seed in range(150):
        check(seed)


def run_build(folder, flags, needs=None, **environment):
    if needs and not (platform.machine() == "x86_64" and torch.cpu.get_capabilities().get(needs)):
        pytest.skip(f"needs {needs}")
    library = folder / "kernels.so"
    kernels.build(cpp_compiler(), library, flags)
    command = [sys.executable, "-m", cases.__name__, library, "100"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert not result.returncode, result.stderr[-3000:]


@pytest.mark.parametrize(
    ("flags", "needs"),
    [
        pytest.param(AVX2, "avx2", id="8 lanes"),
        pytest.param([], None, id="4 lanes, as NEON has", marks=pytest.mark.slow),
        pytest.param(AVX512, "avx512_bw", id="16 lanes without VNNI", marks=pytest.mark.slow),
        pytest.param([*AVX2, "-mavxvnni"], "avx_vnni", id="8 with VNNI", marks=pytest.mark.slow),
    ],
)
def test_other_instruction_sets(tmp_path, flags, needs):
    run_build(tmp_path, flags, needs)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's library")
def test_under_address_sanitizer(tmp_path):
    def library(name):
        ask = [cpp_compiler(), f"-print-file-name={name}"]
        return subprocess.check_output(ask, text=True).strip()

    if not os.path.isabs(library("libasan.so")):
        pytest.skip("the compiler has no AddressSanitizer")
    # The sanitizer wraps the throwing of exceptions, and so must find libstdc++ when it starts.
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    flags = ["-O1", "-march=native", "-fsanitize=address"]
    run_build(tmp_path, flags, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


def test_threads_and_neighbours_change_no_bit():
    weight = quantize_matrix(torch.randn(256, 512), 8)
    x = torch.randn(40, 512)
    results = []
    operands = [cases.attention_operands(seed) for seed in range(30)]
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(
                [NATIVE_LINEAR(x, *weight, 256), *(FUSED_ATTENTION(*o) for o in operands)]
            )
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(NATIVE_LINEAR(x[7:8], *weight, 256), results[0][0][7:8])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_weights_and_inputs_do_not_overflow(bits, rows):
    extremes = torch.tensor([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
    weight = pack(extremes[:, None, None].expand(2, 1, 32), torch.ones(2, 1).bfloat16(), bits)
    for sign in (1, -1):
        ours = NATIVE_LINEAR(torch.full((rows, 32), sign * 127.0), *weight, 2)
        torch.testing.assert_close(ours, (sign * 127.0 * 32 * extremes).expand(rows, 2))


@pytest.mark.parametrize("flaw", [torch.nan, torch.inf])
def test_a_flaw_reaches_the_result_of_its_own_row(flaw):
    x = torch.randn(3, 70)
    x[1, 40] = flaw
    finite = NATIVE_LINEAR(x, *quantize_matrix(torch.randn(5, 70), 8), 5).isfinite()
    assert finite.tolist() == [[True] * 5, [False] * 5, [True] * 5]
    for seed in range(20):
        operands = cases.attention_operands(seed)
        operands.query[0, 0, 0] = flaw
        finite = FUSED_ATTENTION(*operands)[0].isfinite().flatten(0, 1)
        assert finite[1:].all() and (not finite[0].any() or flaw == torch.inf)


def test_operands_that_do_not_fit_are_refused():
    operands = cases.attention_operands(0)
    with pytest.raises(RuntimeError, match="wrong type or shape"):
        FUSED_ATTENTION(*operands._replace(key_positions=operands.key_positions[..., 1:]))
    packed, scales = encode(torch.randn(1, 1, 3, 8), 8)
    new = torch.ones(1, 1, 8)
    past_the_end = torch.tensor([[[0, 0, 3]]])
    real = torch.tensor([[True]])
    with pytest.raises(RuntimeError, match="no such slot"):
        NATIVE_STORE(packed, packed, scales, scales, new, new, past_the_end, real, 8, False)
    with pytest.raises(RuntimeError, match="no such slot"):
        NATIVE_TAKE(packed[0], past_the_end[0])
    with pytest.raises(RuntimeError, match="wrong type or shape"):
        NATIVE_LINEAR(torch.ones(1, 64), *quantize_matrix(torch.ones(5, 64), 8), 33)


@pytest.mark.parametrize("part", ["key_scales", "value_scales"])
def test_a_flaw_in_a_quantized_slot_reaches_the_result(part):
    operands = attention_operands(AttentionCase(storage=8))
    getattr(operands, part)[0][0, 0, 3] = torch.nan
    finite = FUSED_ATTENTION(*operands)[0].isfinite()
    assert not finite[0, :3].any() and finite[0, 3:].all()


@pytest.mark.parametrize("width", [64, 576])
def test_the_largest_sums_of_integers_do_not_overflow(width):
    operands = attention_operands(AttentionCase(storage=8, key_width=width, value_width=0))
    operands.query.fill_(0.01)
    operands.keys[0].fill_(255)
    operands.key_scales[0].fill_(0.01)
    operands.bias.zero_()
    expected = tuple(attend_in_aten(operands))
    torch.testing.assert_close(FUSED_ATTENTION(*operands), expected, rtol=1e-4, atol=1e-4)


def test_many_faint_slots_beside_a_strong_one_keep_their_share():
    """Each has too little of the attention to show in 16 bits, but together they have 3%."""
    operands = attention_operands(AttentionCase(storage=8, older=8000))
    operands.query_positions.add_(8000)
    operands.query.zero_()
    operands.bias.zero_()
    operands.bias[..., 0] = 12.5
    operands.values[0][:, :, 1:] = 255
    expected = attend_in_aten(operands).output
    torch.testing.assert_close(FUSED_ATTENTION(*operands)[0], expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "score",
    [
        "",
        "add(score",
        "add(score, key))",
        "log(score)",
        "add(score, length)",
        "add(score, 1e)",
        "add(score, table(1, key))",
        "add(score, table(0, key, key))",
        "add(score, table(0, score))",
        "neg(" * 1000 + "score" + ")" * 1000,
    ],
    ids=lambda score: score[:30],
)
def test_a_damaged_formula_is_refused(score):
    operands = cases.attention_operands(0)._replace(score=score, tables=[torch.ones(3)])
    with pytest.raises(RuntimeError, match="cannot compute this score formula"):
        FUSED_ATTENTION(*operands)


@pytest.mark.parametrize(
    ("score", "is_computed"),
    [
        ("add(score, table(0, key))", True),
        ("add(score, mul(float(table(0, head)), key))", True),
        ("add(score, mul(table(0, head), key))", False),
        ("where(gt(table(0, key), 0.1), score, -inf)", False),
    ],
)
def test_arithmetic_in_a_tables_own_16_bits_is_left_to_aten(score, is_computed):
    assert kernels.kernels_compute(parse(score), [torch.ones(9).bfloat16()]) == is_computed


def test_a_kernel_that_is_built_wrongly_is_noticed(monkeypatch):
    kernels.check_kernels()
    monkeypatch.setattr(kernels.operators, "NATIVE_LINEAR", lambda *x: 1.01 * NATIVE_LINEAR(*x))
    with pytest.raises(RuntimeError, match="gives wrong results"):
        kernels.check_kernels()


def test_no_saved_graph_runs_once_a_library_has_failed_its_check(monkeypatch):
    monkeypatch.setattr(loading, "_loaded", [])
    monkeypatch.setattr(loading, "_faults", [])
    monkeypatch.setattr(kernels.operators, "NATIVE_LINEAR", lambda *x: 1.01 * NATIVE_LINEAR(*x))
    with pytest.raises(RuntimeError, match="gives wrong results"):
        loading.load_kernels()
    with pytest.raises(RuntimeError, match="in a new process"):
        sh_compile.load(Path(__file__).parents[1] / "stored" / "model-1", backend="eager")


def test_a_build_that_fails_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(loading, "cpp_compiler", lambda: "false")
    with pytest.warns(UserWarning, match="cannot be built here"):
        assert loading.built_kernels.__wrapped__() is None
    assert not list(tmp_path.iterdir())


def test_a_build_that_was_begun_early_is_awaited_and_not_repeated(monkeypatch, tmp_path):
    builders = []
    begun = threading.Event()

    def build(compiler, library):
        builders.append(threading.current_thread())
        begun.set()
        time.sleep(0.1)
        library.write_text("built")

    monkeypatch.setattr(loading, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(loading, "_loaded", [])
    monkeypatch.setattr(kernels, "build", build)
    loading.build_kernels_meanwhile("eager", torch.device("cpu"))
    assert not begun.wait(0.05)
    loading.build_kernels_meanwhile("inductor", torch.device("cpu"))
    assert begun.wait(10)
    assert loading.built_kernels.__wrapped__().read_text() == "built"
    assert len(builders) == 1 and builders[0] is not threading.current_thread()


def test_code_that_is_compiled_ahead_of_time_calls_the_kernels(tmp_path):
    """AOTInductor hands over lists, strings, absent and written operands in a way of its own."""
    kinds = [
        attention_operands(AttentionCase(torch.float32, counters=0)),
        attention_operands(AttentionCase(8, is_ring=True, window=70, formula="MPT's ALiBi")),
    ]
    index = torch.tensor([[[0, 0, 3], [0, 1, 3]]])
    storing = *torch.randn(2, 1, 2, 32), index, torch.tensor([[True]]), 8, True
    leaves, structure = tree_flatten((kinds, storing))
    tensors, copies = ([x.contiguous().clone() for x in leaves if torch.is_tensor(x)] for _ in "ab")

    def step(*given):
        given = iter(given)
        filled = [next(given) if torch.is_tensor(x) else x for x in leaves]
        (plain, ring), storing = tree_unflatten(filled, structure)
        state = ring.keys, ring.values, ring.key_scales, ring.value_scales
        NATIVE_STORE(*(runs[0] for runs in state), *storing)
        return FUSED_ATTENTION(*plain)[0], FUSED_ATTENTION(*ring._replace(rotated=True))[0]

    (tmp_path / NATIVE).mkdir()
    name = native._compile(tracing.export(step, tensors), tmp_path, threaded=False)
    ours = native._Library(tmp_path / name).run(*tensors)
    torch.testing.assert_close([*ours, *tensors], [*step(*copies), *copies], rtol=0, atol=0)


def test_a_check_leaves_a_core_to_a_build_and_then_takes_it_back(monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(loading, "_BUILDING", threading.Lock())
    with loading.beside_the_build():
        assert counts == []
    with loading._BUILDING, pytest.raises(KeyError), loading.beside_the_build():
        raise KeyError
    assert counts == [3, 4]
