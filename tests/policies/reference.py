"""The policies, slowly and obviously: one head, one token at a time, with the whole history."""

import math
from dataclasses import dataclass, field

import torch

from .. import plain

GAMMA = 2 ** (-1 / 64)


@dataclass(eq=False)
class Slot:
    position: int
    key: torch.Tensor
    value: torch.Tensor
    novelty: float
    count: int = 1
    s: float = 0.0
    z: float = 0.0
    history: dict = field(default_factory=dict)  # query position -> probability


def distance(a, b):
    return float((a - b).square().sum())


def lowest(slots, n, worth):
    return sorted(slots, key=lambda slot: (worth(slot), slot.position))[:n]


def window(slots, budget, n, seen):
    return slots[4 : 4 + n]


def h2o(slots, budget, n, seen):
    old = slots[: budget - (budget // 2 - n)]
    return lowest(old, n, lambda slot: sum(slot.history.values()))


def scissorhands(slots, budget, n, seen, w=400, r=10):
    def times_low(slot):
        return sum(p < 1 / (t + 1) for t, p in slot.history.items() if t >= seen - w)

    return lowest(slots[: budget - r], n, lambda slot: -times_low(slot))


def merge(slots, budget, n, seen):
    recent = max(budget // 4, n + 8) - n
    open_slots = [slot for slot in slots[:-recent] if slot.position >= 4]
    dropped = lowest(open_slots, n, lambda slot: (slot.s / slot.z + 0.3 / budget) * slot.novelty)
    survivors = [slot for slot in open_slots if slot not in dropped]
    homes = [min(survivors, key=lambda u, j=j: distance(u.key, j.key)) for j in dropped]
    for u in set(homes):
        family = [u, *(j for j, home in zip(dropped, homes, strict=True) if home is u)]
        weights = {x: x.s / x.z + 1e-12 for x in family}  # an indexer may never have taken any
        u.key = sum(w * x.key for x, w in weights.items()) / sum(weights.values())
        u.value = sum(w * x.value for x, w in weights.items()) / sum(weights.values())
        u.count, u.s = sum(x.count for x in family), sum(x.s / x.z for x in family) * u.z
    return dropped


def run_head(queries, keys, values, choose, budget, n, reads=None):
    """[G, T, D], [T, D] and [T, D] -> the outputs [G, T, D], and each step's positions."""
    slots = []
    outputs = []
    held = []
    for t, (key, value) in enumerate(zip(keys, values, strict=True)):
        if len(slots) == budget:
            dropped = choose(slots, budget, n, t)
            slots = [slot for slot in slots if slot not in dropped]
        novelty = min((distance(key, slot.key) for slot in slots), default=math.inf)
        slots.append(Slot(t, key, value, novelty))
        scores = queries[:, t] @ torch.stack([slot.key for slot in slots]).T / len(key) ** 0.5
        if reads is not None:
            scores[:, ~torch.tensor(reads(t, [slot.position for slot in slots]))] = -math.inf
        p = (scores + scores.new_tensor([slot.count for slot in slots]).log()).softmax(-1)
        outputs.append(p @ torch.stack([slot.value for slot in slots]))
        for slot, mean in zip(slots, p.mean(0).tolist(), strict=True):
            slot.history[t], slot.s, slot.z = mean, GAMMA * slot.s + mean, GAMMA * slot.z + 1
        held.append([slot.position for slot in slots])
    return torch.stack(outputs, 1), held


def run(model, tokens, choose, budgets, n):
    """One row's logits from a decoder of ``plain.Rotary``, and ``held[layer][kv head][step]``."""
    x = model.embed(tokens[None])
    held = []
    for block, own in zip(model.blocks, budgets, strict=True):
        q, k, v = (y[0] for y in block.mixer.project(block.norm(x)))
        heads = zip(q.chunk(len(k)), k, v, own, strict=True)
        indexer = getattr(block.mixer, "indexer", None)
        reads = indexer and indexer.on_slots(block.norm(x)[0])
        results = [run_head(*head[:3], choose, head[3], n, reads) for head in heads]
        x = x + block.mixer.out(plain.merged(torch.cat([out for out, _ in results])[None]))
        x = x + block.down(torch.nn.functional.gelu(block.up(x)))
        held.append([positions for _, positions in results])
    return model.head(x)[0], held
