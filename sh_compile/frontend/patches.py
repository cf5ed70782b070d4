"""Every change that tracing makes to torch, to Python or to the process, and the lock around them.

Three rules hold for each patch here. It is made under ``LOCK``, so two threads cannot restore each
other's patches out of order. It is undone whatever happens. And it acts only in the thread that
made it, so another thread may run the original model, or a transformed one, meanwhile.
"""

import builtins
import contextlib
import functools
import gc
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch
from torch import fx, nn
from torch._dynamo.convert_frame import compile_lock
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import _symbolic_trace
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.nn.attention import flex_attention
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..passes import defer_code
from . import flex, lines, shape_cache, size_cache
from .compiling import IsCompiling, is_library

Function = Callable[..., Any]
# An export replaces the built-in functions, so the real ones are kept here.
PYTHON_MAX = max
PYTHON_MIN = min

# torch.compile holds this lock while it compiles, and so never reads a patched function. It also
# saves and restores the same global flags as torch.export.
LOCK = compile_lock
OBJECTS_BETWEEN_COLLECTIONS = 100_000  # the garbage collector's first threshold while tracing
_caching = False  # whether the caches of shapes are in place; read and written under the lock


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Keep other threads from tracing, and cache this thread's work on symbolic shapes.

    torch's tracers and symbolic sizes share global state.
    """
    with LOCK, contextlib.ExitStack() as stack:
        if not _caching:
            stack.enter_context(_set(sys.modules[__name__], "_caching", True))
            stack.enter_context(_caching_shapes())
            stack.enter_context(_collecting_seldom())
        yield


@contextlib.contextmanager
def _caching_shapes() -> Iterator[None]:
    """Put our caches of symbolic sizes and of fake results in the place of torch's own."""
    compute = shape_cache.cached(FakeTensorMode._dispatch_impl)
    with contextlib.ExitStack() as stack:
        for name in size_cache.OPERATIONS:
            operation = size_cache.cached(name, getattr(SymNode, name))
            stack.enter_context(_replaced(SymNode, name, operation))
        for name in ("_dispatch_impl", "_cached_dispatch_impl"):
            stack.enter_context(_replaced(FakeTensorMode, name, compute))
        yield


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Make the garbage collector wait longer. Python has this only for all threads at once.

    Tracing makes objects by the million, and each full collection visits all of torch.
    """
    young, *older = gc.get_threshold()
    try:
        if young:  # 0 means that the user has switched the collector off
            gc.set_threshold(PYTHON_MAX(young, OBJECTS_BETWEEN_COLLECTIONS), *older)
        yield
    finally:
        gc.set_threshold(young, *older)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop this thread's log messages, warnings and output to stderr. Errors are still raised."""
    is_enabled = logging.Logger.isEnabledFor

    def only_critical(logger: logging.Logger, level: int) -> bool:
        return level > logging.ERROR and is_enabled(logger, level)

    with (
        _replaced(logging.Logger, "isEnabledFor", only_critical),
        _warnings_ignored(),
        _set(sys, "stderr", _OthersOnly(sys.stderr)),  # a failed export prints its whole graph
    ):
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Surround a call of ``torch.export`` or ``make_fx``, and hide its effects from other threads.

    Both replace ``nn.Module.__call__``, and raise flags that tell all code that it is being traced.
    """
    patch_method = _symbolic_trace._Patcher.patch_method

    def patch_in_this_thread(patcher: Any, cls: type, name: str, new: Function, **how: Any) -> None:
        patch_method(patcher, cls, name, _by_thread(new, getattr(cls, name)), **how)

    flags = (
        torch.compiler.is_compiling,
        torch.compiler.is_exporting,
        _symbolic_trace.is_fx_symbolic_tracing,
    )
    with exclusive(), quietly(), contextlib.ExitStack() as stack:
        stack.enter_context(
            _replaced(_symbolic_trace._Patcher, "patch_method", patch_in_this_thread)
        )
        for flag in flags:
            stack.enter_context(_rewired(flag, elsewhere=lambda: False))
        stack.enter_context(_with_short_notes())
        stack.enter_context(_without_needless_searches())
        stack.enter_context(_replaced(proxy_tensor, "proxy_call", shape_cache.traced_whole))
        stack.enter_context(_replaced(fx.GraphModule, "recompile", defer_code))
        yield


@contextlib.contextmanager
def calling_model(is_compiling: IsCompiling) -> Iterator[None]:
    """Surround the model's own call within a trace, so that it takes a path that can be read."""
    plain_len = len

    def symbolic_len(x: Any, /) -> Any:
        return x.shape[0] if type(x) is FakeTensor and x.ndim else plain_len(x)

    with (
        _rewired(torch.compiler.is_compiling, here=lambda: is_compiling),
        _rewired(torch.compiler.is_exporting, here=lambda: is_compiling),
        # torch's fused transformer layers would hide their attention in one opaque operation.
        _replaced(torch.backends.mha, "get_fastpath_enabled", lambda: False),
        # Python's own len gives a plain int, and would fix the number of rows or tokens.
        _replaced(builtins, "len", symbolic_len),
        _rewired(flex_attention.flex_attention, here=flex.attend),
        _rewired(flex_attention.create_block_mask, here=flex.create_mask),
    ):
        yield


@contextlib.contextmanager
def without_torch_compile() -> Iterator[None]:
    """Run ``torch.compile``d functions eagerly. torch has this only for all threads at once.

    Another thread's compiled function is slower meanwhile, and computes the same.
    """
    with LOCK, torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def noting_fixed_sizes() -> Iterator[list[str]]:
    """Yield a list that fills with the model's lines that make an ``int`` of a symbolic size."""
    found: list[str] = []
    plain = torch.SymInt.__int__

    def noting(size: torch.SymInt) -> int:
        if not size.node.expr.is_number:
            found.append(lines.of_caller())
        return plain(size)

    with _replaced(torch.SymInt, "__int__", noting), _replaced(torch.SymInt, "__index__", noting):
        yield found


Condition = Callable[[torch.SymBool, types.FrameType], bool | None]


@contextlib.contextmanager
def answering_conditions(answer: Condition) -> Iterator[None]:
    """Call ``answer`` with each condition on sizes that code outside torch tests, and its frame.

    If it returns None, torch decides as usual.
    """
    with LOCK:
        plain = torch.SymBool.__bool__
        thread = threading.get_ident()
        of_a_size = torch.SymInt.__bool__.__code__  # which `if size:` goes through

        def asked(condition: torch.SymBool) -> bool:
            frame = sys._getframe(2 if sys._getframe(1).f_code is of_a_size else 1)
            is_torch = frame.f_globals.get("__name__", "").partition(".")[0] == "torch"
            is_ours = threading.get_ident() == thread and not is_torch
            given = answer(condition, frame) if is_ours else None
            return plain(condition) if given is None else given

        # An export turns an `assert` that it cannot decide into a node. It finds the `assert` in
        # the first frame outside torch's own files, so this function must pass for torch's.
        asked.__code__ = asked.__code__.replace(co_filename=plain.__code__.co_filename)
        with _set(torch.SymBool, "__bool__", asked):
            yield


@contextlib.contextmanager
def branching_on_extremes() -> Iterator[None]:
    """Make ``max`` and ``min`` of sizes branch in the model's own code, as Python's own do.

    An export replaces them by functions that give a symbolic maximum or minimum. A mask of
    ``max(T, 64)`` rows then has a size that no pass can read. As a branch, each side has a plain
    one.
    """

    def in_own_code(python: Function, exported: Function) -> Function:
        def extreme(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(2)  # past _by_thread's
            return (exported if is_library(caller) else python)(*args, **kwargs)

        return extreme

    with (
        _replaced(builtins, "max", in_own_code(PYTHON_MAX, builtins.max)),
        _replaced(builtins, "min", in_own_code(PYTHON_MIN, builtins.min)),
    ):
        yield


@contextlib.contextmanager
def _with_short_notes() -> Iterator[None]:
    """Make a trace note less in each node: the model's own line, and no memory format.

    torch would read the whole stack, keep only ``forward`` methods, and test three formats.
    """
    own_line = types.SimpleNamespace(summary=lines.own_frame)
    extract = _by_thread(lambda: own_line, fx.proxy.CapturedTraceback.extract)
    describe = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
    with (
        _set(fx.proxy, "CapturedTraceback", types.SimpleNamespace(extract=extract)),
        _replaced(fx.proxy.TracerBase, "_filter_traceback_frames", lambda tracer, stack: stack),
        _replaced(proxy_tensor, "_extract_tensor_metadata", describe),
    ):
        yield


def _without_needless_searches() -> contextlib.AbstractContextManager[None]:
    """Keep an export from searching each node for sizes that depend on data, if none does."""
    name = "_free_unbacked_symbols_with_path"
    search = getattr(symbolic_shapes, name)

    def search_if_any(*args: Any, **kwargs: Any) -> Any:
        return {} if kwargs.get("pending") == set() else search(*args, **kwargs)

    return _replaced(symbolic_shapes, name, search_if_any)


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Put the parameters of the modules that this thread builds on the meta device."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with LOCK, register_module_parameter_registration_hook(_by_thread(to_meta, lambda *_: None)):
        yield


def _by_thread(here: Function, elsewhere: Function) -> Function:
    """Return a function that calls ``here`` in the current thread, and ``elsewhere`` in others."""
    thread = threading.get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (here if threading.get_ident() == thread else elsewhere)(*args, **kwargs)

    return dispatch


@contextlib.contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for all threads, and put back what was there."""
    with LOCK:
        had_own = name in vars(owner)
        own = vars(owner).get(name)
        try:
            setattr(owner, name, value)
            yield
        finally:
            if had_own:
                setattr(owner, name, own)
            else:
                delattr(owner, name)


@contextlib.contextmanager
def _replaced(owner: object, name: str, here: Function) -> Iterator[None]:
    """Replace, for this thread, a function that its callers look up as an attribute."""
    with LOCK, _set(owner, name, _by_thread(here, getattr(owner, name))):
        yield


@contextlib.contextmanager
def _rewired(
    function: Any, here: Function | None = None, elsewhere: Function | None = None
) -> Iterator[None]:
    """Replace a function's code, which also reaches callers that have imported it by name.

    This thread then calls ``here``, and others ``elsewhere``. Each defaults to the function as it
    was.
    """
    with LOCK:
        code = function.__code__
        defaults = function.__kwdefaults__
        plain = types.FunctionType(code, function.__globals__, None, function.__defaults__)
        plain.__kwdefaults__ = defaults
        relay_to = _by_thread(here or plain, elsewhere or plain)
        try:
            # In this order, a call from another thread finds its defaults at every moment.
            function.__kwdefaults__ = (defaults or {}) | {"relay_to": relay_to}
            function.__code__ = _relay.__code__
            yield
        finally:
            function.__code__ = code
            function.__kwdefaults__ = defaults


def _relay(*args: Any, relay_to: Function, **kwargs: Any) -> Any:
    return relay_to(*args, **kwargs)


@contextlib.contextmanager
def _warnings_ignored() -> Iterator[None]:
    """Add a filter for this thread's warnings. ``catch_warnings`` would affect all threads."""
    threads = {threading.get_ident()}

    class MatchesHere(type):
        def __subclasscheck__(cls, category: type) -> bool:
            return threading.get_ident() in threads

    # A filter is (action, message, category, module, line). This category matches by thread.
    entry = ("ignore", None, MatchesHere("Here", (Warning,), {}), None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, entry)
        yield
    finally:
        threads.clear()  # another thread's catch_warnings may have copied the list
        with contextlib.suppress(ValueError):  # resetwarnings() has removed it
            filters.remove(entry)


class _OthersOnly:
    """A stream that drops what the thread that made it writes, for as long as it is stderr."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread = threading.get_ident()

    def write(self, text: str) -> int:
        # A log handler that was made meanwhile keeps this object, and must not stay silent.
        if threading.get_ident() == self.thread and sys.stderr is self:
            return len(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
