"""Making transformers' indexers traceable, which choose the keys in learned sparse attention.

An *indexer* rates each key, or each *run* of a few adjacent tokens, and a query attends to the top
k. transformers' helpers for that pack the tokens into runs, cut the top-k to the length, and
scatter its indices into a mask. No size in those grows evenly with the number of tokens, as the
passes need. So capture calls stand-ins, which leave the nodes of ``ops/selection.py`` in the graph.
"""

import inspect
import math
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from ...ops.selection import BEST_KEYS, ENDING_RUNS
from .identity import is_from_transformers

Helpers = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class _Selection:
    """Stands in for the indices. It is no tensor, so a model that computes with it is refused."""

    taken: Tensor  # bool [batch, queries, keys]


# The stand-ins have the parameters of transformers' helpers. `STAND_INS` pairs them up.
def _keys(keys: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
    return keys


def _runs(
    states: Tensor, attention_mask: Tensor, group_size: int, tail: None = None, **_: Any
) -> tuple[Tensor, None]:
    return ENDING_RUNS(states, group_size), None


def _best_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> _Selection:
    return _best_runs(scores, attention_mask, budget, 1)


def _best_runs(
    scores: Tensor,
    attention_mask: Tensor,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **_: Any,
) -> _Selection:
    if budget < group_size or (group_size > 1 and not include_tail):
        raise ValueError("its indexer leaves some queries no key")
    return _Selection(BEST_KEYS(scores, attention_mask, budget - budget % group_size, group_size))


def _mask(config: object, topk_indices: _Selection, query_states: Tensor, kv_length: int) -> Tensor:
    return torch.where(topk_indices.taken.tril()[:, None], 0.0, -math.inf).to(query_states.dtype)


BY_TOKEN = "prepare_indexer_keys", "select_indexer_tokens"
BY_RUN = "prepare_compression_groups", "select_compression_indices"
TO_MASK = "build_attention_mask_from_topk"
STAND_INS: Helpers = dict(
    zip((*BY_TOKEN, *BY_RUN, TO_MASK), (_keys, _best_tokens, _runs, _best_runs, _mask), strict=True)
)


def replace_indexers(model: nn.Module) -> None:
    """Let the indexers, and the modules that make masks of their choice, call the stand-ins."""
    indexers = set(_indexers(model))
    for module in model.modules() if indexers else ():
        helpers = _helpers(module)
        if module in indexers or {helper.__name__ for helper in helpers.values()} == {TO_MASK}:
            own = _forward(module)
            stand_ins = {name: STAND_INS[helper.__name__] for name, helper in helpers.items()}
            names = own.__globals__ | stand_ins
            # The same code with other globals, so that transformers' module stays untouched.
            new = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
            new.__kwdefaults__ = own.__kwdefaults__
            module.forward = types.MethodType(new, module)


def settle_ties(model: nn.Module) -> None:
    """Let the indexers take the oldest of equally rated keys.

    ``torch.topk`` takes any, and which ones depends on the device and on the tokens that follow.
    """
    mode = _StableTopK()
    for indexer in _indexers(model):
        indexer.register_forward_pre_hook(mode.begin, prepend=True)
        indexer.register_forward_hook(mode.end, always_call=True)


class _StableTopK(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._topk if func in (torch.topk, Tensor.topk) else func)(*args, **(kwargs or {}))

    def begin(self, *_: object) -> None:
        self.__enter__()

    def end(self, *_: object) -> None:
        self.__exit__(None, None, None)

    @staticmethod
    def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        values, indices = x.sort(dim=dim, descending=largest, stable=True)
        return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _forward(module: nn.Module) -> Any:
    """Return a module's ``forward`` without its decorators, which only adapt the call."""
    return inspect.unwrap(inspect.getattr_static(module, "forward"))


def _helpers(module: nn.Module) -> Helpers:
    """Return the helpers of transformers that a module's forward calls, by its names for them."""
    if "forward" in vars(module) or not inspect.isfunction(own := _forward(module)):
        return {}
    named: dict[str, Any] = {name: own.__globals__.get(name) for name in own.__code__.co_names}
    return {name: x for name, x in named.items() if _is_helper(x)}


def _is_helper(function: Any) -> bool:
    """Return whether a function is transformers' helper, with just the stand-in's parameters."""
    if not is_from_transformers(function) or function.__name__ not in STAND_INS:
        return False

    def named(x: Callable[..., Any]) -> list[tuple[str, object]]:
        parameters = inspect.signature(x).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.VAR_KEYWORD]

    return named(function) == named(STAND_INS[function.__name__])


def _indexers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the indexers. Each model's file has its own helpers, and not all do the same."""
    for module in model.modules():
        theirs = {helper.__name__: helper for helper in _helpers(module).values()}
        for pair in (BY_TOKEN, BY_RUN):
            if theirs.keys() - {TO_MASK} == set(pair) and _agree(theirs, *pair):
                yield module


def _agree(theirs: Helpers, prepare: str, select: str) -> bool:
    """Return whether the helpers named ``prepare`` and ``select`` give the stand-ins' mask.

    A real top-k is larger than any sequence that the numerical verifier runs, so that would never
    see a key left out. This example is small enough to do so.
    """
    tokens = 23  # neither this nor `top_k` is a whole number of runs
    top_k = 7
    seeded = torch.Generator().manual_seed(0)
    queries, states = torch.randn(2, 1, tokens, 4, generator=seeded, device="cpu").double()
    counts = torch.arange(tokens + 1, device="cpu")[None]
    config = types.SimpleNamespace(_attn_implementation="eager")
    run = {"group_size": 3} if prepare in BY_RUN else {}

    def mask(helpers: Helpers) -> Tensor:
        keys = helpers[prepare](states, counts, **run)
        keys = keys[0].cumsum(2).sum(2) if run else keys  # which tells a run's tokens apart
        chosen = helpers[select](queries @ keys.mT, counts, top_k, **run)
        return helpers[TO_MASK](config, chosen, queries, tokens) == 0

    try:
        to_mask = {TO_MASK: getattr(masking_utils, TO_MASK)}
        return torch.equal(mask({**to_mask, **theirs}), mask(STAND_INS))
    except Exception:  # the helpers take other arguments
        return False
