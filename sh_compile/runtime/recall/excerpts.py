"""The parts of a prompt in which its question may stand, and how likely each token is to be in it.

    | first tokens | ... | end of a message | start of a long one |  ...  | last tokens |

People put a question last, or before some instructions, or before a long text: in the same message,
the system message or an earlier turn. So it is near the prompt's end, or near the edge of a
message. All these *excerpts* are searched for, and the search finds out which one asks.
"""

from typing import NamedTuple

import numpy as np

from ...layout import SINKS
from ..tokens import has_id

TAIL = 192  # so many last tokens may hold the question
MARGIN = 48  # as may so many on each side of the start of the last long message
HEADER = 4  # about so many tokens at the start of a message name its role

# A token's weight is 1, and more if it is near the edge of a message or the prompt's end.
EDGE_BONUS = 1
END_BONUS = 0.3
NEAR = 16  # a bonus falls to 1/e over so many tokens
BEFORE_TAIL = 0.85  # a factor for the earlier excerpts, since most questions come last


class Excerpts(NamedTuple):
    """Some tokens of a prompt."""

    indices: np.ndarray  # ascending
    weights: np.ndarray


def excerpts_of(prompt: np.ndarray, message_ends: tuple[int, ...], most: int) -> Excerpts:
    """Return up to ``most`` tokens of a prompt that have ids, the newest if there are more."""
    ends = np.flatnonzero(np.isin(prompt, message_ends))
    tail_start = max(len(prompt) - TAIL, SINKS)
    # The last long message is the one in which the tail begins.
    message_start = int(ends[ends < tail_start].max(initial=-1)) + 1
    ranges = [
        np.arange(SINKS, MARGIN),
        np.arange(message_start - MARGIN, message_start + MARGIN),
        np.arange(tail_start, len(prompt)),
    ]
    indices = np.unique(np.concatenate(ranges))
    indices = indices[(indices >= SINKS) & (indices < len(prompt))]
    indices = indices[has_id(prompt[indices])][-most:]

    edges = np.concatenate([[-1], ends, [len(prompt)]])
    following = np.searchsorted(edges, indices)
    after_edge = np.maximum(indices - edges[following - 1] - HEADER, 0)
    to_edge = np.minimum(after_edge, edges[following] - indices)
    to_end = len(prompt) - indices
    weights = 1 + EDGE_BONUS * np.exp(-to_edge / NEAR) + END_BONUS * np.exp(-to_end / NEAR)
    weights[indices < tail_start] *= BEFORE_TAIL
    # The template's own tokens ask for nothing, and would find the other messages' edges.
    weights[np.isin(indices, ends[:, None] + np.arange(HEADER + 1))] = 0
    return Excerpts(indices, weights.astype(np.float32))
