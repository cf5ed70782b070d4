"""The Triton kernel for unquantized experts, against one matmul for each row."""

import importlib.util

import pytest
import torch

from sh_compile.kernels import TRITON_FLOAT_EXPERTS
from sh_compile.kernels.gpu import check, float_experts
from sh_compile.ops.experts import NOBODY
from ..promises import assert_close

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.interpreted,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton"),
    pytest.mark.filterwarnings("error:the Triton kernel"),  # or ATen would be tested in its place
]


def problem(rows, count, dtype=torch.float32, inputs=70, outputs=75):
    """Return the operands, with weights that are stored [E, O, I], and the right result."""
    x = torch.randn(rows, inputs).to(dtype)
    weights = torch.randn(count, outputs, inputs).to(dtype).mT
    experts = torch.randint(count, (rows,))
    expected = (x[:, None].double() @ weights[experts].double())[:, 0]
    experts[2::5] = NOBODY
    expected[2::5] = 0
    return (x.cuda(), weights.cuda(), experts.cuda()), expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "count"), [(1, 4), (40, 3), (200, 1), (300, 2)])
def test_each_row_gets_its_own_experts_result(rows, count, dtype):
    (x, weights, experts), expected = problem(rows, count, dtype)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    for stored in (weights, weights.contiguous()):
        assert_close(TRITON_FLOAT_EXPERTS(x, stored, experts).cpu().double(), expected, tolerance)


def test_it_neither_waits_nor_copies_a_weight(counted):
    operands, _ = problem(5, 3)
    TRITON_FLOAT_EXPERTS(*operands)  # which is checked first
    with counted() as seen:
        TRITON_FLOAT_EXPERTS(*operands)
    assert not seen.waits
    assert max(event.nbytes for event in seen.allocations) < operands[1][0].nbytes


def test_aten_multiplies_if_the_kernel_is_wrong(monkeypatch):
    launch = float_experts.float_experts_in_triton
    monkeypatch.setattr(check, "_verdicts", {})
    monkeypatch.setattr(float_experts, "float_experts_in_triton", lambda *x: 1.02 * launch(*x))
    operands, expected = problem(5, 3)
    with pytest.warns(UserWarning, match="for experts is not used"):
        assert_close(TRITON_FLOAT_EXPERTS(*operands).cpu().double(), expected)
