"""A model as verified graphs, and how it gets a cache and a back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import fx, nn

from ..backends.torch.device import plain_mode
from ..backends.torch.kernels import beside_the_build, uses_kernels
from ..backends.torch.runner import TorchRunner
from ..distributed.ranks import Ranks
from ..distributed.sharding import Share
from ..errors import honest_about_memory, refusing
from ..frontend import lines, patches
from ..frontend.changes import ModelWatch
from ..frontend.decoder import CallModel, Decoder
from ..frontend.hf.adapt import encoder_of
from ..frontend.hf.encoder import Encoder
from ..frontend.model import Captured
from ..layout import CacheSpec, Layout
from ..layout import budget as budgets
from ..layout.index_spec import index_allowance
from ..layout.recall_plan import plan_recall
from ..passes import (
    RetrievalHeads,
    choose_heads,
    describe_lowerings,
    describe_sites,
    facts,
    find_outliers,
    holds_integers,
    measure_heads,
    pipeline,
    simhash_embeddings,
)
from ..policies import Policy
from ..report import Report, format_bytes
from ..runtime import Bounds, Engine, Punctuation, Retriever, SimHashTable, Weights, retriever_for
from ..verify import verify_rewriting
from .identity import AUTOCASTING, agreement, observed
from .options import CompileOptions
from .quantizing import quantize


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
    weight_bits: int | None = None  # of most layers of `step`, once it has been quantized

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

    def _quantized(self, bits: int | None) -> Program:
        first_token = self.model.description.generation_config.bos_token_id
        quantized = quantize(self.step, self.original, bits, first_token)
        fingerprint = f"{self.weights.fingerprint()} {quantized.method}"
        return replace(self._with_copies(quantized.step, fingerprint), weight_bits=quantized.bits)

    def _with_copies(self, step: fx.GraphModule, fingerprint: str) -> Program:
        weights = observed(Weights.known_as(fingerprint), step, self.cache_spec, self.share)
        agrees = agreement(self.step, self.cache_spec, frozen=True)
        watch = ModelWatch(self.source, self.call, agrees)
        return replace(self, step=step, weights=weights, watch=watch)

    @plain_mode(*AUTOCASTING)
    @honest_about_memory()
    @patches.exclusive()
    def build(
        self, settings: CompileOptions, token_texts: Callable[[], Iterable[str]], repack: bool
    ) -> Compiled:
        """
        Args:
            token_texts: Gives the text of each token id, or none. It is only called for recall.
            repack: Copy weights into faster layouts. Quantized weights are repacked anyway.
        """
        is_quantized = settings.weight_bits is not None or holds_integers(self.step)
        if repack and not is_quantized:
            return self.repacked().build(settings, token_texts, repack=False)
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
        punctuation = self._punctuation(token_texts() if heads else [])
        recall = recall.searching_by(heads.spec if heads else None, punctuation.is_known)
        layout = replace(layout, recall=recall.sizes)
        # Quantization would hide an error, so a quantized cache is verified unquantized.
        exact = cache_spec.lay_out(layout.slots, layout.chunk, policy, None)
        without_warning = self.bounds._replace(context_length=None)
        with refusing(self.model.description.name, lines.of_model(self.source)):
            _, engine = self._assemble(exact, own, policy, "eager", without_warning)
            with beside_the_build():
                verify_rewriting(engine, self.original, facts(self.whole))

        final = self._quantized(settings.weight_bits) if is_quantized else self
        if heads is not None:
            final = replace(final, step=pipeline.add_features(final.step, heads))
        retriever = self._retriever(layout, punctuation)
        graph, engine = final._assemble(
            layout, own, policy, settings.backend, self.bounds, retriever
        )
        ranks = None if self.share is None else self.share.ranks
        optional_io = engine.runner.optional_io
        encoder = (
            encoder_of(self.original.model) if optional_io.width or optional_io.sources else None
        )
        report = final._report(graph, engine.layout, settings, recall.notes)
        return Compiled(engine, report, graph, policy, ranks, encoder)

    def _assemble(
        self,
        unsharded: Layout,
        own: CacheSpec,
        policy: Policy,
        backend: str,
        bounds: Bounds,
        retriever: Retriever | None = None,
    ) -> tuple[fx.GraphModule, Engine]:
        layout = unsharded if self.share is None else self.share.of(unsharded, own, policy)
        graph = pipeline.add_cache(self.step, layout, policy)
        runner = TorchRunner.of(graph, layout, policy, backend)
        engine = Engine(
            runner,
            layout,
            self.weights,
            bounds,
            retriever=retriever,
            unsharded=unsharded,
            watch=self.watch,
        )
        return graph, engine

    def _punctuation(self, texts: Iterable[str]) -> Punctuation:
        """All ranks must choose the same spans, although only some may have found the tokenizer."""
        own = Punctuation.of(texts, self.bounds.vocab_size)
        if self.share is None:
            return own
        return max(self.share.ranks.gather([own]), key=lambda each: each.is_known)

    def _retriever(self, layout: Layout, punctuation: Punctuation) -> Retriever | None:
        if layout.recall is None:
            return None
        simhash = SimHashTable(simhash_embeddings(self.whole))
        message_ends = self.model.description.message_ends
        return retriever_for(layout, simhash, punctuation, message_ends, self.bounds.longest)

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
        if self.weight_bits is not None:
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
            weight_bits=self.weight_bits,
        )


def _note_on_weights(gm: fx.GraphModule) -> str:
    distinct = {x.data_ptr(): x for x in gm.state_dict().values()}.values()
    floats = sum(x.nbytes for x in distinct if x.is_floating_point())
    whole = format_bytes(sum(x.nbytes for x in distinct))
    return f"weights: {whole}, of which {format_bytes(floats)} are not quantized"
