"""The kernels' tests on builds for other people's machines. ``make other-machines`` runs them.

They need a process of their own, in which this machine's kernels are never loaded.
"""

import subprocess
import sys

import pytest

from sh_compile import kernels
from sh_compile.backends.torch import kernels as loading
from . import cases, test_kernels, test_lowering
from .emulated import build_program, emulated_kernels

GCC = ["aarch64-linux-gnu-g++"]
CLANG = ["clang++", "--target=aarch64-linux-gnu"]
# A compiler's command, and the processor of qemu that has no more than that build may use.
ARM_BUILDS = {
    "Clang, NEON with dot products, as a Mac has": (
        [*CLANG, "-march=armv8.2-a+dotprod"],
        "cortex-a76",
    ),
    "Clang, plain NEON": ([*CLANG, "-march=armv8-a"], "cortex-a72"),
    "GCC, NEON with dot products": ([*GCC, "-mcpu=neoverse-n1"], "neoverse-n1"),
    "GCC, plain NEON": ([*GCC, "-mcpu=cortex-a72"], "cortex-a72"),
}


@pytest.mark.parametrize("flags", [["-march=native"], []], ids=["this processor", "plain x86-64"])
def test_clang(tmp_path, flags):
    kernels.build("clang++", tmp_path / "kernels.so", flags)
    subprocess.run(
        [sys.executable, "-m", cases.__name__, tmp_path / "kernels.so", "100"], check=True
    )


@pytest.fixture(scope="class", params=ARM_BUILDS)
def _on_arm(request, tmp_path_factory):
    compiler, processor = ARM_BUILDS[request.param]
    program = tmp_path_factory.mktemp("arm") / "kernels"
    build_program(compiler, program)
    assert not cases.has_kernels()
    with (
        emulated_kernels(["qemu-aarch64", "-cpu", processor, program]),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(loading, "_loaded", [program])
        assert cases.has_kernels()
        yield


@pytest.mark.usefixtures("_on_arm")
class TestOnArm:
    def test_the_check_at_loading(self):
        kernels.check_kernels()

    @pytest.mark.parametrize("check", cases.CHECKS)
    def test_random_shapes(self, check):
        for seed in range(60):
            check(seed)

    def test_flaws_and_extremes(self):
        test_kernels.test_a_flaw_reaches_the_result_of_its_own_row(float("nan"))
        test_kernels.test_a_flaw_in_a_quantized_slot_reaches_the_result("value_scales")
        test_kernels.test_many_faint_slots_beside_a_strong_one_keep_their_share()
        test_kernels.test_operands_that_do_not_fit_are_refused()

    @pytest.mark.parametrize("case", ["merge at 8 bits", "soft caps and rings at 4 bits"])
    def test_whole_models(self, case):
        test_lowering.test_the_report_says_which_site_has_the_kernel_and_the_logits_stay(case)
