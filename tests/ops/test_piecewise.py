"""The ATen lowering of attention for a GPU, which converts a few slots at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sh_compile.ops import piecewise, quantize

STORAGES = [torch.float16, torch.bfloat16, 8, 4]


def stored(vectors, storage):
    """Return the slots, their scales and bits, and the vectors that they stand for."""
    if storage in (8, 4):
        packed, scales = quantize.encode(vectors, storage)
        return (packed, scales, storage), quantize.decode(packed, scales, storage, torch.float64)
    return (vectors.to(storage), None, None), vectors.to(storage).double()


@given(st.sampled_from([torch.float32, *STORAGES]), st.integers(1, 40), st.integers(0, 99))
def test_the_pieces_make_the_whole(storage, slots, seed):
    torch.manual_seed(seed)
    operands, vectors = stored(torch.randn(2, 3, slots, 24), storage)
    queries = torch.randn(2, 3, 2, 5, 24)
    weights = torch.randn(2, 3, 2, 5, slots).softmax(-1)
    scores = piecewise.DOT_KEYS_PIECEWISE(queries, *operands).double()
    output = piecewise.MIX_VALUES_PIECEWISE(weights, *operands).double()
    vectors = vectors[:, :, None]
    torch.testing.assert_close(scores, queries.double() @ vectors.mT, rtol=0, atol=1e-4)
    rounding = 1e-5 if storage in (8, 4) else 8 * torch.finfo(storage).eps
    torch.testing.assert_close(output, weights.double() @ vectors, rtol=0, atol=rounding)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.sizes += [x.nbytes for x in tree_leaves(results) if torch.is_tensor(x)]
        return results


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_no_tensor_is_as_large_as_the_keys(storage):
    operands, _ = stored(torch.randn(2, 2, 300, 64), storage)
    queries = torch.randn(2, 2, 2, 1, 64)

    def largest(dot, mix):
        with Allocations() as seen:
            mix(dot(queries, *operands), *operands)
        return max(seen.sizes)

    keys = operands[0].nbytes
    assert largest(piecewise._dot_keys_piecewise, piecewise._mix_values_piecewise) <= keys / 2
    assert largest(piecewise.dot_keys, piecewise.mix_values) >= 2 * keys
