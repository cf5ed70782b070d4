"""Spreads a mean budget over layers and KV heads, by what eviction costs each on sample text.

Each head is replayed with the real policy at a few budgets while all others stay exact. The error
in its output, projected on the gradient of the log-likelihood of labels sampled from the model, and
squared, estimates the KL divergence that it causes. Slots then go where they save the most.

A *slot* holds one token's key and value in one head. A *site* is one attention operation, and a
*store* is the cached keys and values that one or more sites attend to. A *passage* is a piece of
the sample text.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..backends.torch.runner import TorchRunner
from ..compiler import CompileOptions, Program, analyse
from ..errors import check_count
from ..integrations.inputs import check_tokens
from ..layout.budget import Plan, smallest_share
from ..passes import pipeline
from ..policies import Policy
from ..runtime import Bounds, Engine, Weights
from .quality import Progress
from .recording import Recording, record

NUM_TRIAL_BUDGETS = 7  # at which each head's cost is measured; it is interpolated between them
MAX_PASSAGES = 6
BUDGETS_PER_PASSAGE = 5  # a passage is so many mean budgets long, and no head gets more slots
MAX_QUOTATIONS = 6  # at the end of a passage
QUOTATION_TOKENS = 12
TOKENS_PER_QUOTATION = 8 * QUOTATION_TOKENS  # so quotations take at most an eighth of a passage


class _ExactRun(NamedTuple):
    """A passage that was run with nothing evicted. Both fields have one entry for each site."""

    recordings: list[Recording]
    gradients: Sequence[Tensor]  # of the log-likelihood, with respect to the site's output


def calibrate(
    model: nn.Module,
    token_ids: Tensor | Sequence[int],
    budget: int = 512,
    policy: str | Policy = "merge",
    chunk: int | None = None,
    progress: Progress | None = None,
) -> Plan:
    """Return a plan for ``transform(model, budget=plan)``, which gives each KV head its own budget.

    Args:
        model: The original model, as ``transform`` takes it.
        token_ids: One long text, from which up to six passages are taken, or the passages
            themselves as [passages, tokens]. They must be longer than the budget.
        budget: The mean number of slots for each KV head.
        policy: The eviction policy that the plan will be used with.
        chunk: Slots freed at a time. The plan keeps it.
        progress: Is called with the work done and the work in all.
    """
    check_count("budget", budget)
    options = CompileOptions.checked(budget, policy, chunk=chunk)
    return calibrate_program(analyse(model), torch.as_tensor(token_ids), options, progress)


def calibrate_program(
    program: Program, token_ids: Tensor, options: CompileOptions, progress: Progress | None = None
) -> Plan:
    """Calibrate a model that has already been analysed. ``options.budget`` is the mean budget."""
    mean_budget = options.budget
    policy = options.policy
    assert isinstance(mean_budget, int)
    chunk = options.chunk or policy.default_chunk(mean_budget)
    passages = _passages(program, token_ids, mean_budget)

    # A head may get any of `budgets`, but is measured only at `trials`.
    smallest = smallest_share(mean_budget, chunk, policy)
    largest = min(passages.shape[1], BUDGETS_PER_PASSAGE * mean_budget)
    budgets = list(range(smallest, largest, chunk))
    indices = np.geomspace(1, len(budgets), NUM_TRIAL_BUDGETS).round().astype(int) - 1
    trials = sorted({budgets[index] for index in indices})

    generator = torch.Generator().manual_seed(0)
    heads_by_store = [store.heads for store in program.cache_spec.stores]
    costs = torch.zeros(sum(heads_by_store), len(trials), dtype=torch.float64)
    for number, passage in enumerate(passages):
        exact = _run_exactly(program, _with_quotations(passage, generator), mean_budget, generator)
        for trial, slots in enumerate(trials):
            costs[:, trial] += _costs(program, exact, slots=slots, chunk=chunk, policy=policy)
            if progress is not None:
                progress(number * len(trials) + trial + 1, len(passages) * len(trials))

    curves = _interpolate(costs, trials, budgets)
    spare_chunks = (mean_budget - smallest) // chunk * len(curves)
    by_head = iter(budgets[index] for index in _allocate(curves, spare_chunks))
    by_store = tuple(tuple(next(by_head) for _ in range(heads)) for heads in heads_by_store)
    return Plan(by_store, chunk)


def _passages(program: Program, token_ids: Tensor, mean_budget: int) -> Tensor:
    """Return the passages [count, length] to calibrate on. A single text is cut into several."""
    if token_ids.ndim == 1:
        token_ids = token_ids[None]
    tokens, _ = check_tokens(token_ids, None, program.bounds.vocab_size)
    length = min(tokens.shape[1], program.bounds.longest or tokens.shape[1])
    if len(tokens) == 1:
        length = min(length, BUDGETS_PER_PASSAGE * mean_budget)
        count = min(MAX_PASSAGES, tokens.shape[1] // length)
        starts = torch.linspace(0, tokens.shape[1] - length, count).long()
        tokens = tokens[0, starts[:, None] + torch.arange(length)]
    if length <= mean_budget + 1:
        raise ValueError(
            f"calibration needs passages longer than the budget of {mean_budget}, but the text and "
            f"the model allow only {length} tokens"
        )
    return tokens[:, :length]


def _with_quotations(passage: Tensor, generator: torch.Generator) -> Tensor:
    """Return a copy of the passage whose end is replaced by quotations from its first half.

    Prose seldom needs a distant token exactly, so retrieval heads would otherwise look idle.
    """
    passage = passage.clone()
    length = len(passage)
    for number in range(min(MAX_QUOTATIONS, length // TOKENS_PER_QUOTATION)):
        start = int(torch.randint(length // 2 - QUOTATION_TOKENS, (), generator=generator))
        end = length - number * QUOTATION_TOKENS
        passage[end - QUOTATION_TOKENS : end] = passage[start : start + QUOTATION_TOKENS]
    return passage


def _run_exactly(
    program: Program, passage: Tensor, first_scored: int, generator: torch.Generator
) -> _ExactRun:
    """Run a passage with full attention, and backpropagate from labels sampled from its logits."""
    with torch.inference_mode(False), torch.enable_grad():
        scored = torch.arange(first_scored, len(passage))
        logits, recordings = record(program, passage.clone(), scored)
        log_p = logits.float().log_softmax(-1)
        labels = torch.multinomial(log_p.detach().exp().cpu(), 1, generator=generator)
        likelihood = log_p.gather(1, labels.to(log_p.device)).sum()
        outputs = [recording.output for recording in recordings]
        return _ExactRun(recordings, torch.autograd.grad(likelihood, outputs))


@torch.no_grad()
def _costs(program: Program, exact: _ExactRun, *, slots: int, chunk: int, policy: Policy) -> Tensor:
    """Estimate, for each KV head of each store, the KL that a budget of ``slots`` causes."""
    # The graph holds only the sites, on their recorded inputs. Its token ids are positions in them.
    cache_spec = replace(program.cache_spec, recurrent=())
    length = len(exact.gradients[0])
    budgets = [[slots] * store.heads for store in cache_spec.stores]
    layout = cache_spec.lay_out(budgets, chunk, policy, None)
    inputs = [recording.inputs for recording in exact.recordings]
    graph = pipeline.add_cache(pipeline.replay_sites(program.step, inputs), layout, policy)
    runner = TorchRunner.of(graph, layout, policy, "eager")
    engine = Engine(runner, layout, Weights.known_as("recordings"), Bounds(length))
    positions = torch.arange(length)[None]
    mask = torch.ones_like(positions, dtype=torch.bool)
    joined = engine.feed(engine.new_cache(1), positions, mask, keep=0)[0]
    outputs = joined.split([gradient[0].numel() for gradient in exact.gradients], 1)

    costs = [torch.zeros(store.heads, dtype=torch.float64) for store in cache_spec.stores]
    sites = zip(cache_spec.sites, outputs, exact.recordings, exact.gradients, strict=True)
    for store, output, recording, gradient in sites:
        effect = (output - recording.output.flatten(1)) * gradient.flatten(1)
        by_head = effect.unflatten(1, (len(costs[store]), -1)).sum(2)  # [tokens, KV heads]
        costs[store] += by_head.square().sum(0).cpu()
    return torch.cat(costs)


def _interpolate(costs: Tensor, trials: list[int], budgets: list[int]) -> np.ndarray:
    """Turn costs [heads, trials] into [heads, budgets], as piecewise powers of the budget."""
    # More slots never hurt, whatever the noise says.
    falling = costs.flip(1).cummax(1).values.flip(1)
    log_costs = falling.clamp_min(1e-30).log().numpy()
    return np.exp([np.interp(np.log(budgets), np.log(trials), head) for head in log_costs])


def _allocate(curves: np.ndarray, spare_chunks: int) -> list[int]:
    """Return how many of the spare chunks of slots each head gets.

    ``curves[head, n]`` is a head's cost with n of them. Each round makes the grant that saves the
    most for each chunk. A grant may be of several, since a curve can be flat before it falls.
    """
    num_heads, num_budgets = curves.shape
    granted = np.zeros(num_heads, dtype=int)
    while spare_chunks:
        extra = np.arange(num_budgets) - granted[:, None]  # [heads, budgets]
        current = curves[np.arange(num_heads), granted]
        saving = (current[:, None] - curves) / np.maximum(extra, 1)
        saving[(extra < 1) | (extra > spare_chunks)] = -1
        head, chunks = np.unravel_index(saving.argmax(), saving.shape)
        if saving[head, chunks] < 0:
            break
        spare_chunks -= int(chunks - granted[head])
        granted[head] = chunks
    return granted.tolist()
