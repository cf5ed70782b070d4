"""From a model to a runnable one: capture, passes, verification, back end.

``analyse`` does the slow half, which no setting affects. Its ``Program`` can then be built with
any number of budgets and policies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh

from .backends.torch.device import TorchDevice, plain_mode
from .backends.torch.kernels import uses_kernels
from .backends.torch.runner import TorchRunner, check_backend
from .distributed.ranks import Ranks
from .distributed.sharding import Share, shard
from .errors import UnsupportedModelError, check_count, honest_about_memory, refusing
from .frontend import lines, patches
from .frontend.branches import past_branches
from .frontend.changes import ModelWatch
from .frontend.decoder import CallModel, Decoder
from .frontend.hf.adapt import boundaries_of, encoder_of, is_encoder_decoder
from .frontend.hf.encoder import Encoder
from .frontend.model import Captured, capture_model
from .layout import CacheSpec, Layout, LogitFingerprint
from .layout import budget as budgets
from .layout.index_spec import index_allowance
from .layout.recall_plan import plan_recall
from .passes import (
    LONGEST,
    RetrievalHeads,
    choose_heads,
    describe_lowerings,
    describe_sites,
    facts,
    find_cache_spec,
    find_outliers,
    measure_heads,
    pipeline,
    simhash_embeddings,
    whole_sequence,
)
from .policies import Policy, resolve_policy
from .report import Report, format_bytes
from .runtime import Bounds, Engine, Retriever, SimHashTable, Weights, retriever_for
from .verify import (
    ReferenceLogits,
    arithmetic,
    logit_fingerprint,
    verified_optional_io,
    verified_sources,
    verify_far,
    verify_quantized,
    verify_rewriting,
)

AUTOCASTING = "cpu", "cuda", "mps", "xpu"


@dataclass(frozen=True)
class CompileOptions:
    budget: budgets.Parsed | None
    policy: Policy
    kv_bits: int | None
    backend: str
    chunk: int | None
    recall: bool | None  # None for wherever the model can
    weight_bits: int | None

    @classmethod
    def checked(
        cls,
        budget: budgets.Budget | None = None,
        policy: str | Policy = "merge",
        kv_bits: int | None = None,
        backend: str = "inductor",
        chunk: int | None = None,
        recall: bool | None = None,
        weight_bits: int | None = None,
    ) -> CompileOptions:
        """Find what is wrong with the settings before time is spent on the model."""
        parsed = None if budget is None else budgets.parse_budget(budget)
        policy = resolve_policy(policy)
        for name, bits in (("kv_bits", kv_bits), ("weight_bits", weight_bits)):
            if bits not in (None, 8, 4) or isinstance(bits, float):
                raise ValueError(f"{name} must be None, 8 or 4, not {bits!r}")
        if chunk is not None:
            check_count("chunk", chunk)
        if isinstance(parsed, int):
            budgets.check_fits(parsed, chunk, policy)
        if not isinstance(recall, bool | None):
            raise ValueError(f"recall must be True, False or None, not {recall!r}")
        check_backend(backend)
        return cls(parsed, policy, kv_bits, backend, chunk, recall, weight_bits)


@dataclass(frozen=True)
class Compiled:
    """A model that runs with one set of settings. It holds no weight that it does not read."""

    engine: Engine
    report: Report
    graph: fx.GraphModule
    policy: Policy
    ranks: Ranks | None
    encoder: Encoder | None


@dataclass(frozen=True)
class Program:
    """A model as verified graphs, which no setting affects. ``build`` gives it a cache."""

    model: Captured
    whole: fx.GraphModule  # over one whole sequence, with every site as an `attention` node
    step: fx.GraphModule  # over one step of a batch, still without a cache
    cache_spec: CacheSpec
    weights: Weights
    original: Decoder  # to compare with
    source: nn.Module  # the user's model
    share: Share | None
    call: CallModel | None  # as given to `transform`
    watch: ModelWatch  # notices changes to the user's model

    @property
    def bounds(self) -> Bounds:
        found = facts(self.whole)
        return Bounds(found.vocab_size, found.limit, self.model.description.context_length)

    @functools.cached_property
    def retrieval_heads(self) -> RetrievalHeads | None:
        """The heads by which recall can search, if the model has any."""
        measured = measure_heads(pipeline.for_measuring_heads(self.step))
        stores = self.cache_spec.stores
        if self.share is not None:
            measured = self.share.all_heads(measured)
            stores = self.share.everyone.stores
        channels = (store.heads * (store.key_width + store.value_width) for store in stores)
        return choose_heads(measured, index_allowance(channels))

    def repacked(self) -> Program:
        """The program with its own copies of weights, where they are faster in another form."""
        return self._with_copies(pipeline.repack(self.step), self.weights.fingerprint())

    def _quantized(self, bits: int) -> Program:
        fingerprint = f"{self.weights.fingerprint()} in {bits} bits"
        quantized = pipeline.quantize(self.step, bits)
        verify_quantized(quantized, self.step, self.original, bits)
        return self._with_copies(quantized, fingerprint)

    def _with_copies(self, step: fx.GraphModule, fingerprint: str) -> Program:
        weights = _observed(Weights.known_as(fingerprint), step, self.cache_spec, self.share)
        agrees = _agreement(self.step, self.cache_spec, frozen=True)
        watch = ModelWatch(self.source, self.call, agrees)
        return replace(self, step=step, weights=weights, watch=watch)

    @plain_mode(*AUTOCASTING)
    @honest_about_memory()
    @patches.exclusive()
    def build(self, settings: CompileOptions, repack: bool = False) -> Compiled:
        """Rounded weights are repacked anyway."""
        if repack and settings.weight_bits is None:
            return self.repacked().build(settings)
        budget = settings.budget
        policy = settings.policy
        if budget is None:
            budget = budgets.default_budget(self.model.description.context_length)
        elif isinstance(budget, budgets.Share):
            budget = budget.of(self.bounds.longest)
        own = self.cache_spec
        if settings.kv_bits is not None:
            own = find_outliers(self.step, own, self.bounds.longest)
        cache_spec = own if self.share is None else self.share.everyone
        layout = budgets.lay_out(cache_spec, budget, settings.chunk, policy, settings.kv_bits)
        is_encoder_decoder = bool(facts(self.step).optional_io.sources)
        recall = plan_recall(settings.recall, layout, self.bounds.longest, is_encoder_decoder)
        heads = self.retrieval_heads if recall.brings_spans_back else None
        recall = recall.searching_by(heads.spec if heads else None)
        layout = replace(layout, recall=recall.sizes)
        # Quantization would hide an error, so a quantized cache is verified unquantized.
        exact = cache_spec.lay_out(layout.slots, layout.chunk, policy, None)
        without_warning = self.bounds._replace(context_length=None)
        with refusing(self.model.description.name, lines.of_model(self.source)):
            _, engine = self._assemble(exact, own, policy, "eager", without_warning)
            verify_rewriting(engine, self.original, facts(self.whole))

        final = self if settings.weight_bits is None else self._quantized(settings.weight_bits)
        if heads is not None:
            final = replace(final, step=pipeline.add_features(final.step, heads))
        graph, engine = final._assemble(layout, own, policy, settings.backend, self.bounds)
        ranks = None if self.share is None else self.share.ranks
        optional_io = engine.runner.optional_io
        encoder = (
            encoder_of(self.original.model) if optional_io.width or optional_io.sources else None
        )
        report = self._report(graph, engine.layout, settings, recall.notes)
        return Compiled(engine, report, graph, policy, ranks, encoder)

    def _assemble(
        self, unsharded: Layout, own: CacheSpec, policy: Policy, backend: str, bounds: Bounds
    ) -> tuple[fx.GraphModule, Engine]:
        layout = unsharded if self.share is None else self.share.of(unsharded, own, policy)
        graph = pipeline.add_cache(self.step, layout, policy)
        runner = TorchRunner.of(graph, layout, policy, backend)
        engine = Engine(
            runner,
            layout,
            self.weights,
            bounds,
            retriever=self._retriever(unsharded),
            unsharded=unsharded,
            watch=self.watch,
        )
        return graph, engine

    def _retriever(self, layout: Layout) -> Retriever | None:
        if layout.recall is None:
            return None
        simhash = SimHashTable(simhash_embeddings(self.whole))
        message_ends = self.model.description.message_ends
        return retriever_for(layout, simhash, message_ends, self.bounds.longest)

    def _report(
        self,
        graph: fx.GraphModule,
        layout: Layout,
        settings: CompileOptions,
        recall_notes: list[str],
    ) -> Report:
        compared_at = self.bounds.longest or round(5 * layout.mean_budget)
        notes = list(self.share.notes if self.share else ())
        if scans := len(self.step.graph.find_nodes(op="call_module")):
            notes.append(f"{scans} recurrent layers carry their own state, which is counted")
        notes += recall_notes
        if settings.weight_bits is not None:
            notes.append(_note_on_weights(graph))
        sites = describe_sites(self.whole, layout)
        if uses_kernels(settings.backend, facts(graph).device):
            pairs = zip(sites, describe_lowerings(graph, layout), strict=True)
            sites = tuple(replace(site, lowering=lowering) for site, lowering in pairs)
        return Report(
            model=self.model.description.name,
            policy=layout.policy,
            chunk=layout.chunk,
            kv_bits=layout.kv_bits,
            sites=sites,
            cache_bytes=layout.nbytes,
            full_cache_bytes=layout.full_cache_bytes(compared_at),
            compared_at=compared_at,
            vocab_size=self.bounds.vocab_size,
            context_length=self.bounds.context_length,
            limit=self.bounds.limit,
            notes=tuple(notes),
            weight_bits=settings.weight_bits,
        )


@plain_mode(*AUTOCASTING)
@honest_about_memory()
@patches.exclusive()
def analyse(
    model: nn.Module, mesh: DeviceMesh | None = None, call: CallModel | None = None
) -> Program:
    """Capture a model, prove that it can have a cache, and check the result against it.

    Raises ``UnsupportedModelError`` if any of that fails.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if not (call is None or callable(call)):
        raise ValueError(f"call must be a function of the model and the ids, not {call!r}")
    ranks = None if mesh is None else Ranks(mesh)
    with refusing(type(model).__name__, lines.of_model(model)):
        return _analyse(model, ranks, call)


def _analyse(model: nn.Module, ranks: Ranks | None, call: CallModel | None) -> Program:
    if ranks is not None and is_encoder_decoder(model):
        raise UnsupportedModelError(
            type(model).__name__, "mesh", "an encoder-decoder is not sharded"
        )
    captured = capture_model(model, None if ranks is None else ranks.device, call)
    cells = list(map(pipeline.canonicalize_cell, captured.cells))
    whole = pipeline.canonicalize(captured.path.graph)
    captured.tracer.prove(captured.path)
    whole = past_branches(captured, whole)
    weights = captured.weights
    share = None
    if ranks is not None:
        whole, cells, weights, share = shard(whole, cells, ranks, captured.read)
    step = pipeline.make_step(whole, cells)
    # If no rank has the original, the sharded graph without a cache stands for it.
    original = captured.original or (Decoder(step, _in_one_step) if cells else Decoder(whole))
    cache_spec = replace(find_cache_spec(whole), recurrent=facts(step).recurrent)
    watch = ModelWatch(
        model,
        call,
        _agreement(step, cache_spec, frozen=share is not None),
        shared=_shared_tensors(step, captured.asked),
        keep_model=share is None,
    )
    program = Program(
        model=captured,
        whole=whole,
        step=step,
        cache_spec=cache_spec,
        weights=_observed(watch.following(weights), step, cache_spec, share),
        original=original,
        source=model,
        share=share,
        call=call,
        watch=watch,
    )
    if captured.original is not None:
        verify_far(step, original, _arithmetic(step, cache_spec), program.bounds.longest or LONGEST)
        if is_encoder_decoder(original.model):
            device = TorchDevice(facts(step).device)
            facts(step).optional_io = verified_sources(
                step, original, _arithmetic(step, cache_spec), device
            )
        elif call is None:
            facts(step).boundaries = boundaries_of(original.model)
            facts(step).optional_io = verified_optional_io(
                step, original, _arithmetic(step, cache_spec)
            )
    return program


def _note_on_weights(gm: fx.GraphModule) -> str:
    distinct = {x.data_ptr(): x for x in gm.state_dict().values()}.values()
    floats = sum(x.nbytes for x in distinct if x.is_floating_point())
    whole = format_bytes(sum(x.nbytes for x in distinct))
    return f"weights: {whole}, of which {format_bytes(floats)} are not quantized"


def _arithmetic(step: fx.GraphModule, cache_spec: CacheSpec) -> torch.dtype:
    types = (getattr(torch, store.dtype) for store in cache_spec.stores)
    return arithmetic(min(types, key=lambda dtype: dtype.itemsize), facts(step).device)


def _shared_tensors(step: fx.GraphModule, asked: frozenset[Tensor]) -> list[Tensor]:
    """Return the tensors whose edits the graph follows: those that only the graph has read."""
    read = facts(step).evaluated | {x.data_ptr() for x in asked}
    return [x for x in (*step.parameters(), *step.buffers()) if x.data_ptr() not in read]


def _agreement(
    step: fx.GraphModule, cache_spec: CacheSpec, frozen: bool
) -> Callable[[Decoder], bool]:
    """Return a test of whether a model gives the graph's logits. A frozen one drops the graph."""
    reference = ReferenceLogits(step, _arithmetic(step, cache_spec))
    if frozen:
        reference.freeze()
    return plain_mode(*AUTOCASTING)(reference.agree_with)


def _observed(
    weights: Weights, step: fx.GraphModule, cache_spec: CacheSpec, share: Share | None
) -> Weights:
    """Add the logit fingerprint to the weights.

    The graph is run only when a cache is saved or moved, unless all ranks must run it.
    """

    @functools.cache
    @plain_mode(*AUTOCASTING)
    def after(changes: int) -> LogitFingerprint:
        return logit_fingerprint(step, _arithmetic(step, cache_spec))

    if share is not None:
        first = after(0)
        return replace(weights, behaviour=lambda: None if weights.changes() else first)
    return replace(weights, behaviour=lambda: after(weights.changes()))


def _in_one_step(step: nn.Module, tokens: Tensor) -> Tensor:
    assert isinstance(step, fx.GraphModule)
    return step(*whole_sequence(step, tokens[0], torch.arange(tokens.shape[1])))[0]
