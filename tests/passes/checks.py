"""For tests of one pass at a time: a small graph in, and the expected structure out."""

import torch
from torch import nn
from torch.testing import FileCheck
from transformers.pytorch_utils import Conv1D

from sh_compile.frontend.capture import capture
from sh_compile.frontend.decoder import Decoder
from sh_compile.layout import budget as budgets
from sh_compile.passes import pipeline
from sh_compile.passes.ir.show import show_graph
from sh_compile.policies import resolve_policy
from .. import plain
from ..models import program
from ..plain import Attention
from ..promises import assert_close, random_ids


def after(rewrites, model):
    """The graph after some pipeline. Those over a whole sequence must keep its logits."""
    gm = capture(Decoder(model), "Model")
    for rewrite in rewrites:
        gm = rewrite(gm)
    if len(gm.graph.find_nodes(op="placeholder")) == 1:
        tokens = random_ids(1, 21)
        expected = model(tokens).reshape(-1, plain.VOCAB)
        if len(expected) == 1:  # the model gives only the last position's
            expected = torch.cat([model(tokens[:, :end]).reshape(1, -1) for end in range(1, 22)])
        assert_close(gm(tokens).reshape(21, -1), expected)
    return gm


def one_layer(mixer=Attention, **options):
    return plain.Decoder(mixer, layers=1, **options)


def with_addmm(shared=False):
    """Two of its projections store their weights as gpt2 does, [inputs, outputs]."""
    model = plain.Decoder(Attention, layers=2)
    for block in model.blocks:
        block.down = Conv1D(*block.down.weight.shape)
        nn.init.normal_(block.down.bias)
    if shared:
        model.blocks[1].down = model.blocks[0].down
    return model


def check(gm, *expected, absent=()):
    """The strings are in the graph's text in this order, and the absent ones nowhere."""
    text = show_graph(gm)
    checker = FileCheck()
    for string in expected:
        checker.check(string)
    checker.run(text)
    assert [string for string in absent if string in text] == []


def with_cache(name, budget=24, policy="merge", bits=None):
    found = program(name)
    policy = resolve_policy(policy)
    layout = budgets.lay_out(found.cache_spec, budget, None, policy, bits)
    return pipeline.add_cache(found.step, layout, policy)


def count(gm, operation):
    return show_graph(gm).count(f" = {operation}(")
