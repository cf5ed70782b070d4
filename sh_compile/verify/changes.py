"""Whether a model still gives the logits of the graph that was captured from it.

Running a model can change it harmlessly, as when it stores a mask for later calls. When
``frontend/changes`` sees such a change, this comparison decides. A *step graph* runs on a few new
tokens of each row of a batch.
"""

import torch
from torch import Tensor, fx

from ..frontend.decoder import Decoder
from ..passes import facts, whole_sequence
from .numerics import verify_numerics
from .rewriting import first_logits

TOKENS = 61  # a length that the model is unlikely to have cached a mask for
COLUMNS = 256  # about so many ids of the vocabulary are compared, so that the logits stay small


class ReferenceLogits:
    """Some logits of a step graph without a cache, to compare a model with."""

    def __init__(self, step: fx.GraphModule, dtype: torch.dtype) -> None:
        """``dtype`` is the type whose rounding to expect."""
        seeded = torch.Generator().manual_seed(2)
        length = min(TOKENS, facts(step).longest)
        self._tokens = torch.randint(facts(step).vocab_size, (1, length), generator=seeded)
        self._dtype = dtype
        self._source: fx.GraphModule | Tensor = step

    def freeze(self) -> None:
        """Compute the logits now and let go of the graph, whose weights can then be freed."""
        self._source = self._logits()

    def agree_with(self, model: Decoder) -> bool:
        """Run the model, and return whether its logits differ by no more than rounding."""

        def theirs() -> Tensor:
            with torch.random.fork_rng([]):  # in train mode, dropout draws numbers
                return _some_columns(first_logits(model, self._tokens))

        expected = theirs()
        # A model may return its last position's logits only.
        ours = self._logits()[-len(expected) :]
        return verify_numerics(ours, expected, self._dtype, theirs) is None

    @torch.no_grad()
    def _logits(self) -> Tensor:
        if isinstance(self._source, Tensor):
            return self._source
        everything = torch.arange(self._tokens.shape[1])
        inputs = whole_sequence(self._source, self._tokens[0], everything)
        return _some_columns(self._source(*inputs)[0])


def _some_columns(logits: Tensor) -> Tensor:
    return logits[:, :: max(1, logits.shape[1] // COLUMNS)].clone()
