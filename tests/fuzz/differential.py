"""Draw a decoder, compare it with its rewritten forms, and shrink one that fails.

This uses only the public interface, so that it runs on any release.
"""

import random
import tempfile
import traceback
import warnings

import torch

import sh_compile
from ..garbage import collect_seldom
from .changes import fault_after_changes
from .grammar import PARTS, VOCAB, Decoder, kind_of

LENGTH = 640
ROWS = 5
ACCEPTED = "accepted"
REFUSED = "refused"
TRAP = 0.2  # the chance of each part that can be one


def draw(seed):
    chance = random.Random(seed)
    described = {}
    for part, kinds in PARTS.items():
        sound, *traps = kinds.values()
        choices = chance.choice(traps) if traps and chance.random() < TRAP else sound
        described[part] = chance.choice(list(choices))
    return described


def traps_in(described):
    kinds = {part: kind_of(part, name) for part, name in described.items()}
    return [kind for part, kind in kinds.items() if kind != next(iter(PARTS[part]))]


@torch.no_grad()
def verdict(described):
    """``ACCEPTED``, ``REFUSED``, or what went wrong."""
    model = Decoder(described).eval()
    try:
        with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
            try:
                lm = sh_compile.transform(model, LENGTH, "window", backend="eager", chunk=128)
            except sh_compile.UnsupportedModelError as error:
                return _refusal(described, error)
            if described["gate"] == "zero weight":
                model.gate.fill_(0.7)
            if fault := _difference(model, lm):
                return f"torch: {fault}"
            try:
                sh_compile.export_onnx(lm, folder)
            except sh_compile.UnsupportedModelError as error:
                return _refusal(described, error)
            if fault := _difference(model, sh_compile.load_onnx(folder)):
                return f"ONNX: {fault}"
            if fault := fault_after_changes(model, lm, _difference, seed=str(described)):
                return fault
    except Exception:
        return traceback.format_exc()
    return ACCEPTED


def _refusal(described, error):
    """A refusal is a fault if the decoder has no trap, or if it comes from a crash in a pass."""
    is_crash = "does not foresee" in error.reason or "tracer has no rule" in error.reason
    if is_crash or not traps_in(described):
        return "".join(traceback.format_exception(error))
    return REFUSED


def _difference(model, lm):
    """Compare a long row, a batch that ends just past the onset, and a text of one rare token."""
    longest = min(LENGTH, lm.report.limit.tokens if lm.report.limit else LENGTH)
    seeded = torch.Generator().manual_seed(0)
    for shape in ((1, longest), (ROWS, min(model.onset + 10, longest)), (1, 6)):
        tokens = torch.randint(VOCAB, shape, generator=seeded)
        rare = slice(None) if shape == (1, 6) else -3
        tokens[:, rare] = VOCAB - 1
        cache = lm.new_cache(len(tokens))
        calls = tokens.tensor_split([shape[1] // 3, -2, -1], 1)
        ours = torch.cat([lm(x, cache=cache).logits for x in calls], 1)
        expected = model(tokens)
        gaps = (ours - expected).abs().amax((0, 2)) / expected.abs().max()
        if not (close := gaps <= 2e-4).all():
            first = int(close.int().argmin())
            return f"in {list(shape)} tokens, logits are off by {gaps[first]:.2g} at {first}"
    return None


def shrink(described):
    """Make each part the simplest, as long as the decoder still fails."""
    for part, kinds in PARTS.items():
        simpler = described | {part: next(iter(next(iter(kinds.values()))))}
        if simpler != described and verdict(simpler) not in (ACCEPTED, REFUSED):
            described = simpler
    return described


def attempt(seed):
    found = verdict(described := draw(seed))
    if found in (ACCEPTED, REFUSED):
        return found
    small = shrink(described)
    print(f"seed {seed}, shrunk to {small}\n  {verdict(small)}", flush=True)
    return f"FAILED ({', '.join(traps_in(small))})"


def prepare():
    """A worker's first decoder imports all that the others need."""
    verdict(draw(0))
    collect_seldom()
