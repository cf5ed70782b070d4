"""Check the rewritten graph, without its cache, against the original on a long sequence.

A short check misses what begins late, such as a wide window. Without a cache nothing is evicted, so
the logits must be the original's at any length. The original runs two rows, which also shows
whether a row depends on its batch.

``step`` is the graph that runs some tokens of each row. Here it takes a whole sequence at once.
"""

import functools

import torch
from torch import Tensor, fx

from ..errors import UnsupportedModelError
from ..frontend.decoder import Decoder
from ..passes import facts, whole_sequence
from .numerics import verify_numerics
from .rewriting import VERIFIED_LENGTH, failed, first_logits

LONGEST = 512  # tokens
LONGEST_SCAN = 96  # for a model with recurrent layers, which take the tokens one by one
# The check may cost so many weights times tokens for each node of the graph. Capture's time grows
# with the nodes, and at this rate the check adds about a sixth to it, on a CPU.
WORK_PER_NODE = 1.2e7
TRIES = 3  # rounding may send a token to another expert, so one text of these must agree


def verify_far(step: fx.GraphModule, original: Decoder, dtype: torch.dtype, longest: int) -> None:
    """Refuse the model unless the graph gives its logits, on as many tokens as are affordable."""
    shape = 2, min(affordable_length(step, original), longest)
    found = facts(step)
    seeded = torch.Generator().manual_seed(1)
    for _ in range(TRIES):
        tokens = torch.randint(found.vocab_size, shape, generator=seeded)
        try:
            if (reason := _difference(step, original, tokens, dtype)) is None:
                return
        except (IndexError, RuntimeError) as error:
            raise failed(found.model, error) from error
    raise UnsupportedModelError(found.model, "forward", reason or "")


def affordable_length(step: fx.GraphModule, original: Decoder) -> int:
    """Return on how many tokens the original can be run without slowing ``transform`` much."""
    weights = sum(p.numel() for p in original.parameters()) or 1
    tokens = int(WORK_PER_NODE * len(step.graph.nodes) / weights)
    most = LONGEST_SCAN if step.graph.find_nodes(op="call_module") else LONGEST
    return min(max(tokens, VERIFIED_LENGTH), most) if facts(step).device.type == "cpu" else most


def _difference(
    step: fx.GraphModule, original: Decoder, tokens: Tensor, dtype: torch.dtype
) -> str | None:
    """Return how the logits for the first row of ``tokens`` differ, or None if they agree."""
    ours = step(*whole_sequence(step, tokens[0], torch.arange(tokens.shape[1])))[0]
    try:
        if (together := _compare(ours, original, tokens, dtype)) is None:
            return None
    except Exception:  # a model may take only one row
        together = None
    alone = _compare(ours, original, tokens[:1], dtype)
    if alone or together is None:
        return alone
    return "a row's logits depend on the other rows of its batch"


def _compare(ours: Tensor, original: Decoder, tokens: Tensor, dtype: torch.dtype) -> str | None:
    """Compare piece by piece, so that a median cannot hide a difference that begins late."""
    expected = first_logits(original, tokens)
    again = functools.cache(functools.partial(first_logits, original, tokens))
    for start in range(0, len(expected), VERIFIED_LENGTH):
        # The last piece reaches back, so that it is as long as the others.
        first = max(min(start, len(expected) - VERIFIED_LENGTH), 0)
        piece = slice(first, start + VERIFIED_LENGTH)
        own = ours[-len(expected) :][piece]
        difference = verify_numerics(own, expected[piece], dtype, lambda at=piece: again()[at])  # type: ignore[misc]
        if difference:
            return f"within {tokens.shape[1]} tokens, {difference}"
    return None
