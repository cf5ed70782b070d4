"""Spread a mean budget over layers and KV heads, by what eviction costs each on sample text.

Each head is replayed with the real policy at a few budgets while all others stay exact. The error
in its output, projected on the gradient of the log-likelihood of labels sampled from the model, and
squared, estimates the KL divergence that it causes. Slots then go where they save the most.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
from .recording import Recording, record

RUNGS = 7  # budgets at which each head is measured
PASSAGES = 6
ECHOES = 6
ECHO_LENGTH = 12

Progress = Callable[[int, int], None]


def calibrate(
    model: nn.Module,
    token_ids: Tensor | Sequence[int],
    budget: int = 512,
    policy: str | Policy = "merge",
    chunk: int | None = None,
    progress: Progress | None = None,
) -> Plan:
    """A plan for ``transform(model, budget=plan)`` whose heads have ``budget`` slots on average.

    ``token_ids`` is one long text, from which up to six passages are taken, or the passages
    themselves as [passages, tokens]. They must be longer than the budget. ``progress`` is called
    with the work done and the work in all.
    """
    check_count("budget", budget)
    settings = CompileOptions.checked(budget, policy, chunk=chunk)
    return calibrate_program(analyse(model), torch.as_tensor(token_ids), settings, progress)


def calibrate_program(
    program: Program, token_ids: Tensor, settings: CompileOptions, progress: Progress | None = None
) -> Plan:
    mean = settings.budget
    policy = settings.policy
    assert isinstance(mean, int)
    chunk = settings.chunk or policy.default_chunk(mean)
    passages = _passages(program, token_ids, mean)
    least = smallest_share(mean, chunk, policy)
    most = min(passages.shape[1], 5 * mean)
    shares = list(range(least, most, chunk))
    picks = np.geomspace(1, len(shares), RUNGS).round().astype(int) - 1
    rungs = sorted({shares[i] for i in picks})

    generator = torch.Generator().manual_seed(0)
    heads = [store.heads for store in program.cache_spec.stores]
    costs = torch.zeros(sum(heads), len(rungs), dtype=torch.float64)
    for number, passage in enumerate(passages):
        echoing = _with_echoes(passage, generator)
        recordings, gradients = _sensitivities(program, echoing, mean, generator)
        for rung, slots in enumerate(rungs):
            costs[:, rung] += _costs(program, recordings, gradients, slots, chunk, policy)
            if progress is not None:
                progress(number * len(rungs) + rung + 1, len(passages) * len(rungs))

    # Costs fall roughly as a power of the budget. More slots never hurt, whatever the noise says.
    logs = costs.flip(1).cummax(1).values.flip(1).clamp_min(1e-30).log().numpy()
    curves = np.exp([np.interp(np.log(shares), np.log(rungs), log) for log in logs])
    levels = iter(_allot(curves, (mean - shares[0]) // chunk * len(curves)))
    return Plan(tuple(tuple(shares[next(levels)] for _ in range(n)) for n in heads), chunk)


def _passages(program: Program, token_ids: Tensor, mean: int) -> Tensor:
    token_ids = token_ids[None] if token_ids.ndim == 1 else token_ids
    tokens, _ = check_tokens(token_ids, None, program.bounds.vocab_size)
    length = min(tokens.shape[1], program.bounds.longest or tokens.shape[1])
    if len(tokens) == 1:
        length = min(length, 5 * mean)
        count = min(PASSAGES, tokens.shape[1] // length)
        starts = torch.linspace(0, tokens.shape[1] - length, count).long()
        tokens = tokens[0, starts[:, None] + torch.arange(length)]
    if length <= mean + 1:
        raise ValueError(
            f"calibration needs passages longer than the budget of {mean}, but the text and the "
            f"model allow only {length} tokens"
        )
    return tokens[:, :length]


def _with_echoes(passage: Tensor, generator: torch.Generator) -> Tensor:
    """End the passage with quotations from its first half.

    Prose seldom needs a distant token exactly, so the heads that fetch one would look idle.
    """
    passage, length = passage.clone(), len(passage)
    for echo in range(min(ECHOES, length // (8 * ECHO_LENGTH))):
        start = int(torch.randint(length // 2 - ECHO_LENGTH, (), generator=generator))
        end = length - echo * ECHO_LENGTH
        passage[end - ECHO_LENGTH : end] = passage[start : start + ECHO_LENGTH]
    return passage


def _sensitivities(
    program: Program, passage: Tensor, mean: int, generator: torch.Generator
) -> tuple[list[Recording], Sequence[Tensor]]:
    with torch.inference_mode(False), torch.enable_grad():
        logits, recordings = record(program, passage.clone(), torch.arange(mean, len(passage)))
        log_p = logits.float().log_softmax(-1)
        labels = torch.multinomial(log_p.detach().exp().cpu(), 1, generator=generator)
        likelihood = log_p.gather(1, labels.to(log_p.device)).sum()
        return recordings, torch.autograd.grad(likelihood, [r.output for r in recordings])


@torch.no_grad()
def _costs(
    program: Program,
    recordings: list[Recording],
    gradients: Sequence[Tensor],
    slots: int,
    chunk: int,
    policy: Policy,
) -> Tensor:
    """For each KV head of each store, the cost of giving it so many slots."""
    cache_spec = replace(program.cache_spec, recurrent=())
    length = len(gradients[0])
    layout = cache_spec.lay_out(
        [[slots] * store.heads for store in cache_spec.stores], chunk, policy, None
    )
    graph = pipeline.replay_sites(program.step, [r.inputs for r in recordings])
    runner = TorchRunner.of(pipeline.add_cache(graph, layout, policy), layout, policy, "eager")
    engine = Engine(runner, layout, Weights.known_as("recordings"), Bounds(length))
    rows = torch.arange(length)[None]
    outputs = engine.feed(engine.new_cache(1), rows, rows >= 0, keep=0)[0]

    costs = [torch.zeros(store.heads, dtype=torch.float64) for store in cache_spec.stores]
    by_site = outputs.split([gradient[0].numel() for gradient in gradients], 1)
    sites = zip(cache_spec.sites, by_site, recordings, gradients, strict=True)
    for store, output, exact, gradient in sites:
        effect = (output - exact.output.flatten(1)) * gradient.flatten(1)
        costs[store] += effect.unflatten(1, (len(costs[store]), -1)).sum(2).square().sum(0).cpu()
    return torch.cat(costs)


def _allot(curves: np.ndarray, units: int) -> list[int]:
    """Hand out units one run at a time, to the head whose cost falls most for each."""
    heads, top = curves.shape
    levels = np.zeros(heads, dtype=int)
    while units:
        runs = np.arange(top) - levels[:, None]
        saving = (curves[np.arange(heads), levels][:, None] - curves) / np.maximum(runs, 1)
        saving[(runs < 1) | (runs > units)] = -1
        head, level = np.unravel_index(saving.argmax(), saving.shape)
        if saving[head, level] < 0:
            break
        units -= int(level - levels[head])
        levels[head] = level
    return levels.tolist()
