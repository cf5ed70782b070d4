"""From a model to a runnable one: capture, passes, verification, back end.

``analyse`` does the slow half, which no setting affects. Its ``Program`` can then be built with
any number of budgets and policies.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn

from . import parity, passes
from .backends.compiled import TorchRunner, check_backend
from .cache import budget as budgets
from .cache.layout import Layout, Needs
from .capture import capture
from .errors import UnsupportedModelError, check_count, first_line
from .generation import Engine
from .hf.adapt import Adapted, adapt
from .hf.model import BudgetedModel
from .policies import Policy, resolve_policy
from .report import Limit, Report

VERIFIED_LENGTH = 32


@dataclass(frozen=True)
class Settings:
    budget: budgets.Parsed | None
    policy: Policy
    kv_bits: int | None
    backend: str
    chunk: int | None

    @classmethod
    def checked(
        cls,
        budget: budgets.Budget | None = None,
        policy: str | Policy = "merge",
        kv_bits: int | None = None,
        backend: str = "inductor",
        chunk: int | None = None,
    ) -> Settings:
        """Find what is wrong with the settings before time is spent on the model."""
        parsed, policy = (
            None if budget is None else budgets.parse_budget(budget),
            resolve_policy(policy),
        )
        if kv_bits not in (None, 8, 4) or isinstance(kv_bits, float):
            raise ValueError(f"kv_bits must be None, 8 or 4, not {kv_bits!r}")
        if chunk is not None:
            check_count("chunk", chunk)
        if isinstance(parsed, int):
            budgets.check_fits(parsed, chunk, policy)
        check_backend(backend)
        return cls(parsed, policy, kv_bits, backend, chunk)


@dataclass
class Program:
    model: Adapted
    whole: fx.GraphModule  # over one whole sequence, with every site as an `attention` node
    step: fx.GraphModule  # over one step of a batch, still without a cache
    needs: Needs
    limit: Limit | None
    dtype: torch.dtype
    fingerprint: Callable[[], str]

    @property
    def longest(self) -> int | None:
        """The length up to which the model is trained and the graph holds, if there is one."""
        lengths = self.model.context_length, self.limit and self.limit.tokens
        return min((length for length in lengths if length), default=None)

    def repack(self) -> None:
        """Let the speed passes copy weights, and let go of what they have replaced."""
        self.fingerprint = functools.partial(str, self.fingerprint())
        self.step = passes.join_projections(self.step)

    def lay_out(self, settings: Settings) -> Layout:
        budget = settings.budget
        if budget is None:
            budget = budgets.default_budget(self.model.context_length)
        return budgets.lay_out(
            self.needs, budget, settings.chunk, settings.policy, settings.kv_bits
        )

    def build(self, settings: Settings) -> BudgetedModel:
        layout = self.lay_out(settings)
        graph = passes.add_cache(self.step, layout, settings.policy)
        if settings.kv_bits is None:
            self._verify(graph, layout, settings.policy)
        else:  # rounding would hide an error, so check the same slots unquantised
            exact = self.needs.lay_out(layout.slots, layout.chunk, settings.policy, None)
            self._verify(
                passes.add_cache(self.step, exact, settings.policy), exact, settings.policy
            )
        engine = self._engine(graph, layout, settings.policy, settings.backend)
        engine.context_length = self.model.context_length
        config = self.model.config
        return BudgetedModel.for_type(config.model_type)(
            engine, self._report(layout), config, self.model.generation_config, self.dtype,
            graph, settings.policy,
        )  # fmt: skip

    def _engine(
        self, graph: fx.GraphModule, layout: Layout, policy: Policy, backend: str
    ) -> Engine:
        runner = TorchRunner(graph, layout, policy, backend)
        return Engine(runner, layout, self.fingerprint, graph.meta["vocab_size"], self.limit)

    def _verify(self, graph: fx.GraphModule, layout: Layout, policy: Policy) -> None:
        engine = self._engine(graph, layout, policy, "eager")
        tokens = parity.random_tokens(engine, parity.exact_length(engine, VERIFIED_LENGTH))
        doubtful = self.whole.meta["doubtful_lengths"]
        for pair in parity.paired_logits(engine, self.model.original, tokens, doubtful):
            if difference := passes.verify_numerics(*pair, self.dtype):
                raise UnsupportedModelError(self.model.name, "forward", difference)

    def _report(self, layout: Layout) -> Report:
        compared_at = self.longest or round(5 * layout.mean_budget)
        scans = len(self.model.cells)
        return Report(
            model=self.model.name,
            policy=layout.policy,
            chunk=layout.chunk,
            kv_bits=layout.kv_bits,
            sites=passes.describe_sites(self.whole, layout),
            cache_bytes=layout.nbytes,
            full_cache_bytes=layout.full_cache_bytes(compared_at),
            compared_at=compared_at,
            vocab_size=self.whole.meta["vocab_size"],
            context_length=self.model.context_length,
            limit=self.limit,
            notes=(f"{scans} recurrent layers carry their own state, which is counted",)
            * bool(scans),
        )


def analyse(model: nn.Module) -> Program:
    adapted = adapt(model)
    captured = capture(adapted.decoder, adapted.name)
    weights = [*captured.state_dict().values(), *(w for c in adapted.cells for w in c.parameters())]
    whole = passes.understand(captured)
    step = passes.make_step(whole, adapted.cells)
    needs = replace(passes.find_needs(whole), carried=step.meta["carried"])
    limits = [limit for limit in (whole.meta["limit"], adapted.limit) if limit is not None]
    limit = min(limits, key=lambda limit: limit.tokens, default=None)
    dtype = getattr(
        torch, min((s.dtype for s in needs.stores), key=lambda n: getattr(torch, n).itemsize)
    )
    fingerprint = functools.cache(functools.partial(_fingerprint, weights))
    return Program(adapted, whole, step, needs, limit, dtype, fingerprint)


def _fingerprint(weights: list[Tensor]) -> str:
    """Tells models apart by every byte of their weights, whatever their names and order."""
    sums = {zlib.crc32(w.detach().cpu().reshape(-1).view(torch.uint8).numpy()) for w in weights}
    return f"{zlib.crc32(str(sorted(sums)).encode()):08x}"
