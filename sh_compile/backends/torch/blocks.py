"""Runs one block under ``torch.compile``. A block is a part of the step graph that layers share.

Dynamo checks hundreds of guards at each call. In decode, reading the weights flushes the guards
from the processor's caches, so checking them is a large part of the step. But a block depends on
its tensors alone. So inputs with the layout of earlier ones that passed the guards take a
*shortcut* straight to the compiled code.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ...frontend.patches import exclusive
from ...passes import Shape
from ...progress import stage
from .cuda_graphs import CAPTURE_LOCK
from .inductor import inductor_options

MOST_SHORTCUTS = 256  # of a block; prompts of ever new lengths must not fill the memory


class GuardedCall(NamedTuple):
    """The call of the compiled code that Dynamo made once its guards had passed."""

    code: Callable[..., Any]
    arguments: Sequence[Any]
    results: Sequence[Any]


class CompiledBlock:
    """A graph from tensors to tensors, which is compiled at its first call.

    Args:
        shapes: The sizes of each input, with None where a size varies between calls.
        backend: The name of a torch.compile back end.
        recurs: Whether the same few sizes come again and again, as they do in decode and in the
            steps that verify drafts. Only then are the guards skipped.
        title: What the progress display calls the block.
    """

    def __init__(
        self,
        block: fx.GraphModule,
        shapes: Sequence[Shape],
        *,
        backend: str,
        recurs: bool,
        title: str,
    ) -> None:
        self.shapes = shapes
        self.backend = backend
        self.recurs = recurs
        self.title = title
        self.guarded = torch.compile(block.forward, backend=self._compile, fullgraph=True)
        self.shortcuts: dict[object, Callable[[Sequence[Tensor]], Any]] = {}
        self.fresh = True
        self.latest = threading.local()

    def run_block(self, *inputs: Tensor) -> Any:
        layouts = [(type(x), x.shape, x.stride(), x.storage_offset()) for x in inputs]
        key = torch.get_num_threads(), *layouts
        if (shortcut := self.shortcuts.get(key)) is not None:
            return shortcut(inputs)
        if self.fresh:
            inputs = tuple(map(_mark_dynamic, inputs, self.shapes))
        with contextlib.ExitStack() as stack:
            if any(x.is_cuda for x in inputs):  # any guarded call may compile and autotune
                stack.enter_context(CAPTURE_LOCK)
            if self.fresh:
                stack.enter_context(stage(f"Compiling {self.title}"))
                stack.enter_context(exclusive())  # for its caches of shapes
            outputs = self.guarded(*inputs)
            self.fresh = False
        call = vars(self.latest).pop("call", None)
        if self.recurs and call is not None:
            shortcut = _shortcut(inputs, call, outputs)
            if len(self.shortcuts) >= MOST_SHORTCUTS:
                self.shortcuts.clear()
            if shortcut is not None:
                self.shortcuts[key] = shortcut
        return outputs

    def _compile(self, gm: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        options = {"config_patches": inductor_options()} if self.backend == "inductor" else {}
        code = torch._dynamo.lookup_backend(self.backend)(gm, examples, **options)

        def watched(*arguments: Any) -> Any:
            results = code(*arguments)
            self.latest.call = GuardedCall(code, arguments, results)
            return results

        return watched


def _shortcut(
    inputs: Sequence[Tensor], call: GuardedCall, outputs: Sequence[Tensor]
) -> Callable[[Sequence[Tensor]], Any] | None:
    """Return a function that repeats ``call`` on other inputs, without Dynamo.

    Return None unless the inputs are distinct plain tensors, each argument of the call is an input
    or an integer, and each output is one of the call's results.
    """
    given = {id(x): i for i, x in enumerate(inputs)}
    made = {id(x): i for i, x in enumerate(call.results)}
    if (
        len(given) < len(inputs)
        or any(type(x) not in (Tensor, nn.Parameter) for x in inputs)  # may hide settings
        or any(id(x) not in given and not isinstance(x, int) for x in call.arguments)
        or any(id(x) not in made for x in outputs)
    ):
        return None
    sizes = {i: x for i, x in enumerate(call.arguments) if isinstance(x, int)}
    sources = [given.get(id(x), -1) for x in call.arguments]
    code = call.code
    wanted = [made[id(x)] for x in outputs]

    def run(inputs: Sequence[Tensor]) -> Any:
        results = code(*[sizes[i] if j < 0 else inputs[j] for i, j in enumerate(sources)])
        return [results[i] for i in wanted]

    return run


def _mark_dynamic(tensor: Tensor, shape: Shape) -> Tensor:
    for dim, size in enumerate(shape):
        if size is None and tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor
