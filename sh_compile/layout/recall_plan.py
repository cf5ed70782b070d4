"""Decides whether a model recalls, and says in its report why not.

To *recall* is to prefill *spans*, short runs of evicted text, again. A model that recalls also
*restarts* a sequence from position 0 at the position limit, so that a text may have any length.
"""

import warnings
from dataclasses import replace
from typing import NamedTuple

from .index_spec import IndexSpec
from .reserved_slots import NoRoomForRecallError, Recall
from .state import Layout

ENCODER_DECODER = "recall is for decoders: an encoder-decoder keeps all of its input"
WINDOWS_FIT = (
    "every layer has a sliding window that fits the budget, and forgets as the original does"
)
NO_HEADS = (
    "it searches by the ids of a prompt's last tokens, since no retrieval head was found: the "
    "question must come last"
)
NO_TOKENIZER = (
    "its tokenizer was not found, so recall cannot tell a question by its punctuation, and more "
    "often misses one that does not come last"
)


class RecallPlan(NamedTuple):
    sizes: Recall | None  # None if the model only evicts
    notes: list[str]  # for the report
    brings_spans_back: bool = False  # a model may also have recall only for its restarts

    def searching_by(self, index: IndexSpec | None, knows_punctuation: bool) -> "RecallPlan":
        """Return the plan with the model's retrieval heads, of which there may be none."""
        if self.sizes is None or not self.brings_spans_back:
            return self
        if index is None:
            return self._replace(notes=[*self.notes, NO_HEADS])
        heads = ", ".join(f"{head.kv_head} of site {head.site}" for head in index.heads)
        notes = [f"it searches by attention ({index.token_bytes} bytes a token): KV head {heads}"]
        if not knows_punctuation:
            notes.append(NO_TOKENIZER)
        return self._replace(sizes=replace(self.sizes, index=index), notes=self.notes + notes)


def plan_recall(
    wanted: bool | None, layout: Layout, longest: int | None, is_encoder_decoder: bool
) -> RecallPlan:
    """Size recall for a layout, in a model with ``longest`` positions.

    If the model cannot recall, that is an error where ``wanted`` is True, and a note where it is
    None.
    """
    if wanted is False:
        return RecallPlan(None, [])
    if is_encoder_decoder:
        if wanted:
            raise ValueError(ENCODER_DECODER)
        return RecallPlan(None, [f"no recall, since {ENCODER_DECODER}"])
    if not layout.budgets and not wanted:  # its restarts would only make an exact model inexact
        return RecallPlan(None, [f"no recall, since {WINDOWS_FIT}"])
    if longest is not None and min(layout.budgets, default=0) > longest and not wanted:
        # A text that fits the budget must get the original's logits, and a restart would not.
        return RecallPlan(
            None,
            [
                f"no recall, since the budget holds all {longest} positions of the model: for a "
                "longer text, give a smaller budget or recall=True"
            ],
        )

    if layout.budgets:
        try:
            sizes = Recall.within(round(layout.mean_budget), layout.chunk, longest)
        except NoRoomForRecallError as error:
            if wanted:
                raise
            return RecallPlan(None, [f"no recall, so evicted facts are lost: {error}"])
        sizes = sizes.grown(layout.budgets, layout.chunk, longest)
        notes = [f"recall: {sizes.spans} spans of {sizes.span} tokens, within the budget"]
    else:
        warnings.warn(
            f"recall will bring nothing back: {WINDOWS_FIT}. A budget below the window lets it.",
            stacklevel=2,
        )
        sizes = Recall(spans=1, span=1)  # for which no head has slots
        notes = ["recall: none, as every layer keeps its window"]
    if longest is not None:
        notes.append(f"no limit on a text: it restarts within {longest} positions")
    return RecallPlan(sizes, notes, brings_spans_back=bool(layout.budgets))
