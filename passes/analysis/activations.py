"""Measure how large each input of each layer is, with no text from the user.

The model runs once on made-up tokens. Tokenizers number their tokens roughly by frequency, so the
ids follow Zipf's law, and common words are common. That finds the large inputs nearly as well as
real text does.

The run is in float64. In the model's own type, another processor, device or number of threads
would measure slightly other sizes, and so round some weights the other way.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from sh_compile.ops.experts import by_expert
from sh_compile.ops.quantized_weights import in_parts
from sh_compile.ops.recurrence import Scan
from ..ir import facts, graphs, steps
from ..ir.nodes import op, source
from .layers import find_layers
from .projections import Projection

TOKENS = 384
ZIPF_OFFSET = 20  # an id's chance is in proportion to 1 / (id + ZIPF_OFFSET)

# For each layer, in the graph's order: the root mean square [inputs] of each of its inputs.
Activations = tuple[Tensor, ...]


def measure_activations(
    gm: fx.GraphModule, first_token: int | None, advance: Callable[[int, int], None]
) -> Activations:
    """Run a step graph without a cache. ``first_token`` begins the texts of the model."""
    tokens = _zipf_tokens(facts(gm).vocab_size, min(TOKENS, facts(gm).longest))
    if first_token is not None and 0 <= first_token < facts(gm).vocab_size:
        tokens[0] = first_token
    recorder = _Recorder(gm, advance)
    recorder.run(*steps.whole_sequence(gm, tokens, torch.arange(len(tokens))))
    return tuple(recorder.sizes)


def _zipf_tokens(vocab_size: int, count: int) -> Tensor:
    seeded = random.Random(0)  # Python promises the same numbers in every release
    ratio = 1 + vocab_size / ZIPF_OFFSET
    ids = [int(ZIPF_OFFSET * (ratio ** seeded.random() - 1)) for _ in range(count)]
    return torch.tensor(ids).clamp_max(vocab_size - 1)


class _InFloat64(fx.Interpreter):
    """Runs a graph in float64. A weight is widened only while it is read."""

    def __init__(self, gm: fx.GraphModule, device: torch.device) -> None:
        super().__init__(gm)
        self.device = device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64  # which MPS lacks
        self.varying = graphs.descendants(gm, gm.graph.find_nodes(op="placeholder"), sizes=True)

    def run_node(self, node: Node) -> Any:
        if node.op in ("placeholder", "output") or node not in self.varying:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if op(node) != "embedding":  # which reads only a few rows of its table
            args, kwargs = self.widened((args, kwargs))
        if node.op == "call_module":
            scan: Any = self.fetch_attr(str(node.target))
            return Scan(_Cell(_InFloat64(scan.cell, self.device)))(*args, **kwargs)
        return self.widened(getattr(self, node.op)(node.target, args, kwargs))

    def widened(self, values: Any) -> Any:
        def widen(x: Any) -> Any:
            if isinstance(x, Tensor) and x.is_floating_point():
                return x.to(self.dtype)
            return self.dtype if isinstance(x, torch.dtype) and x.is_floating_point else x

        return fx.node.map_aggregate(values, widen)


class _Cell(nn.Module):
    """A recurrent layer's graph for one token, as an interpreter runs it."""

    def __init__(self, interpreter: fx.Interpreter) -> None:
        super().__init__()
        self.interpreter = interpreter

    def forward(self, *inputs: Tensor) -> Any:
        return self.interpreter.run(*inputs)


class _Recorder(_InFloat64):
    """Notes the sizes of each layer's inputs, and computes nothing after the last layer's."""

    def __init__(self, gm: fx.GraphModule, advance: Callable[[int, int], None]) -> None:
        super().__init__(gm, facts(gm).device)
        self.layers = {layer.node: layer for layer in find_layers(gm)}
        self.advance = advance
        self.sizes: list[Tensor] = []

    def run_node(self, node: Node) -> Any:
        layer = self.layers.get(node)
        if layer is not None:
            rows = self.env[layer.x].flatten(0, -2)
            self.sizes.append(rows.square().mean(0).sqrt().cpu())
            self.advance(len(self.sizes), len(self.layers))
        if len(self.sizes) == len(self.layers):
            return None
        return super().run_node(node) if layer is None else self._multiply(layer)

    def _multiply(self, layer: Projection) -> Tensor:
        def linear(x: Tensor, matrix: Tensor) -> Tensor:
            return torch.cat([x @ rows.to(x.dtype).T for rows in in_parts(matrix)], -1)

        x = self.env[layer.x]
        weight = self.env[layer.weight]
        if op(layer.node) == "linear":
            y = linear(x, weight)
            return y if layer.bias is None else y + self.env[layer.bias]
        return by_expert(
            x,
            self.env[source(layer.node, 2)],
            lambda rows, expert: linear(rows, weight[expert].T),
            count=len(weight),
            outputs=weight.shape[2],
        )
