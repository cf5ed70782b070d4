"""Tracing patches torch and Python. No other thread may notice, and nothing may stay patched."""

import builtins
import gc
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.nn.attention import flex_attention as flex

import sh_compile
from sh_compile.frontend.hf.checkpoint import without_weights
from ..plain import Decoder
from ..promises import assert_close, random_ids

PATIENCE = 120  # seconds; reached only if threads wait for each other


def transform(model):
    return sh_compile.transform(model, 24, backend="eager")


def patchable():
    functions = flex.flex_attention, flex.create_block_mask, torch.compiler.is_compiling
    owners = torch.SymInt, torch.SymBool, nn.Module, logging.Logger, fx.proxy.TracerBase
    owners += SymNode, FakeTensorMode, fx.GraphModule
    return [
        fx.proxy.CapturedTraceback,
        builtins.len,
        sys.stderr,
        gc.get_threshold(),
        [entry for entry in warnings.filters if entry[2].__name__ == "Here"],
        logging.root.manager.disable,
        torch.compiler.is_compiling(),
        torch.compiler.is_exporting(),
        torch.backends.mha.get_fastpath_enabled(),
        [(function.__code__, function.__kwdefaults__) for function in functions],
        [
            {name: getattr(owner, name) for name in vars(owner) if callable(getattr(owner, name))}
            for owner in owners
        ],
    ]


@pytest.fixture(scope="module")
def earlier():
    """A model and its transformed form. The first transform also imports much of torch."""
    model = Decoder(layers=1)
    return model, transform(model)


def test_threads_that_transform_at_once_are_right_and_leave_no_patch(earlier):
    def fails(x):
        raise KeyboardInterrupt

    before = patchable()
    models = [Decoder(layers=1), Decoder(layers=1, before=fails), Decoder(layers=1)]
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(transform, model) for model in models]
    assert isinstance(futures[1].exception(), KeyboardInterrupt)
    assert patchable() == before
    tokens = random_ids(1, 9)
    for number in (0, 2):
        assert_close(futures[number].result()(tokens).logits, models[number](tokens))


def test_another_thread_sees_no_patch_while_a_model_is_traced(earlier, capsys):
    model, lm = earlier
    tokens = random_ids(2, 9)
    expected = model(tokens)
    compiled = torch.compile(torch.sin, backend="eager")
    compiled(expected)
    visits = []

    @torch.no_grad()
    def visit():
        assert not torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        assert torch.backends.mha.get_fastpath_enabled()
        assert logging.getLogger("elsewhere").isEnabledFor(logging.ERROR)
        assert isinstance(flex.create_block_mask(flex.noop_mask, 1, 1, 4, 4, "cpu"), flex.BlockMask)
        assert_close(model(tokens), expected)
        assert_close(lm(tokens).logits, expected)
        assert_close(compiled(expected), expected.sin())
        print("from another thread", file=sys.stderr)
        warnings.warn("from another thread", stacklevel=1)

    def interrupted(x):
        if type(x) is not torch.Tensor:
            visits.append(pool.submit(visit))
            visits[-1].exception(PATIENCE)
        return x

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="another thread"):
        traced = transform(other := Decoder(layers=1, before=interrupted))
    assert [visit.result() for visit in visits] == [None, None]  # the export, and the batch's trace
    assert capsys.readouterr().err.count("from another thread") == 2
    assert_close(traced(tokens).logits, other(tokens))


def test_only_the_thread_that_builds_a_model_without_weights_gets_none():
    built = []

    def build():
        thread = threading.Thread(target=lambda: built.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        return nn.Linear(2, 2)

    assert without_weights(build).weight.is_meta
    assert not built[0].weight.is_meta
