"""From a model to a runnable one: capture, passes, verification, back end.

``analyse`` does the slow half, which no setting affects. Its ``Program`` can then be built with
any number of budgets and policies.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh

from . import parity, passes
from .backends.compiled import TorchRunner, check_backend
from .cache import budget as budgets
from .cache.layout import Layout, Needs
from .cache.weights import Watch, Weights
from .capture import Decoder, capture
from .errors import UnsupportedModelError, check_count, first_line
from .generation import Engine
from .hf.adapt import Adapted, adapt
from .hf.checkpoint import Checkpoint
from .hf.model import BudgetedModel
from .policies import Policy, resolve_policy
from .ranks import Ranks
from .report import Limit, Report
from .sharding import Share, shard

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
        parsed = None if budget is None else budgets.parse_budget(budget)
        policy = resolve_policy(policy)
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
    weights: Weights
    source: nn.Module  # the user's model
    share: Share | None
    repacked: bool = False

    @property
    def longest(self) -> int | None:
        """The length up to which the model is trained and the graph holds, if there is one."""
        lengths = self.model.context_length, self.limit and self.limit.tokens
        return min((length for length in lengths if length), default=None)

    def repack(self) -> None:
        """Let the speed passes copy weights, and let go of what they have replaced."""
        self.weights = Weights.known_as(self.weights.fingerprint())
        self.step = passes.join_projections(passes.transpose_weights(self.step))
        self.repacked = True

    def build(self, settings: Settings) -> BudgetedModel:
        budget, policy = settings.budget, settings.policy
        if budget is None:
            budget = budgets.default_budget(self.model.context_length)
        needs = self.needs if self.share is None else self.share.everyone
        layout = budgets.lay_out(needs, budget, settings.chunk, policy, settings.kv_bits)
        # Rounding would hide an error, so a quantised cache's slots are verified unquantised.
        exact = needs.lay_out(layout.slots, layout.chunk, policy, None)
        self._verify(self._assemble(exact, policy, "eager")[1])

        graph, engine = self._assemble(layout, policy, settings.backend)
        engine.context_length = self.model.context_length
        shared = {x.data_ptr() for x in graph.state_dict().values()}
        own = (*self.source.parameters(), *self.source.buffers())
        engine.copied = Watch(x for x in own if self.repacked or x.data_ptr() not in shared)
        config = self.model.config
        return BudgetedModel.for_type(config.model_type)(
            engine, self._report(engine.layout), config, self.model.generation_config, self.dtype,
            graph, policy,
        )  # fmt: skip

    def _assemble(
        self, whole: Layout, policy: Policy, backend: str
    ) -> tuple[fx.GraphModule, Engine]:
        layout = whole if self.share is None else self.share.of(whole, self.needs, policy)
        graph = passes.add_cache(self.step, layout, policy)
        runner = TorchRunner(graph, layout, policy, backend)
        engine = Engine(runner, layout, self.weights, graph.meta["vocab_size"], self.limit)
        if self.share is not None:
            engine.ranks, engine.schedule = self.share.ranks, whole
        return graph, engine

    def _verify(self, engine: Engine) -> None:
        tokens = parity.random_tokens(engine, parity.exact_length(engine, VERIFIED_LENGTH))
        doubtful = self.whole.meta["doubtful_lengths"]
        try:
            pairs = list(parity.paired_logits(engine, self.model.original, tokens, doubtful))
        except (IndexError, RuntimeError) as error:
            raise UnsupportedModelError(self.model.name, "forward", first_line(error)) from error
        for pair in pairs:
            if difference := passes.verify_numerics(*pair, self.dtype):
                raise UnsupportedModelError(self.model.name, "forward", difference)

    def _report(self, layout: Layout) -> Report:
        compared_at = self.longest or round(5 * layout.mean_budget)
        notes = [] if self.share is None else list(self.share.notes)
        if scans := len(self.model.cells):
            notes.append(f"{scans} recurrent layers carry their own state, which is counted")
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
            notes=tuple(notes),
        )


def analyse(model: nn.Module, mesh: DeviceMesh | None = None) -> Program:
    ranks = None if mesh is None else Ranks(mesh)
    checkpoint = _checkpoint(model, ranks)
    adapted = adapt(model if checkpoint is None else checkpoint.model)
    captured = capture(adapted.decoder, adapted.name)
    weights = Weights(_in_use(adapted.decoder, captured, *adapted.cells), adapted.decoder.buffers())
    whole, share = passes.understand(captured), None
    if ranks is not None:
        whole, adapted.cells, share = shard(whole, adapted.cells, ranks, checkpoint)
        held = (x for gm in (whole, *adapted.cells) for x in gm.state_dict().values())
        weights = Weights(x for x in held if x.is_floating_point() and x.ndim > 1)
    step = passes.make_step(whole, adapted.cells)
    if checkpoint is not None:  # no rank has the original
        adapted.original = Decoder(step, _in_one_step) if adapted.cells else Decoder(whole)

    needs = replace(passes.find_needs(whole), carried=step.meta["carried"])
    limits = [limit for limit in (whole.meta["limit"], adapted.limit) if limit is not None]
    limit = min(limits, key=lambda limit: limit.tokens, default=None)
    dtype = min((getattr(torch, s.dtype) for s in needs.stores), key=lambda t: t.itemsize)
    return Program(adapted, whole, step, needs, limit, dtype, weights, model, share)


def _in_use(model: nn.Module, *graphs: fx.GraphModule) -> list[Tensor]:
    """The parameters that the graphs read, which leaves out adapters that are switched off."""
    reads = [(gm, n) for gm in graphs for n in gm.graph.find_nodes(op="get_attr") if n.users]
    used = {passes.attribute(*read).data_ptr() for read in reads}
    return [p for p in model.parameters() if type(p) is not nn.Parameter or p.data_ptr() in used]


def _checkpoint(model: nn.Module, ranks: Ranks | None) -> Checkpoint | None:
    """Where to read the weights from, if the model has none."""
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    if not weights or not all(weight.is_meta for weight in weights):
        return None
    if ranks is None:
        raise UnsupportedModelError(
            type(model).__name__,
            "device_map",
            "its weights are on the meta device or offloaded. Load it onto one device, or shard it "
            "with transform(model, mesh=mesh) or --tensor-parallel",
        )
    return Checkpoint(model, ranks.device)


def _in_one_step(step: nn.Module, tokens: Tensor) -> Tensor:
    assert isinstance(step, fx.GraphModule)
    return step(*passes.whole_sequence(step, tokens[0], torch.arange(tokens.shape[1])))[0]
