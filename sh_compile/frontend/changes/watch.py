"""Deciding whether a captured graph is still the user's model.

The graph reads most weights in the model's own memory. So it follows an edit to their values, which
only makes earlier caches invalid. Any other change is refused for as long as it lasts. The
exception is one that running the model could have made, such as a mask that is stored on first use.
The model is then run, and must still give the graph's logits.

A *snapshot* describes the whole model and reads every weight, which a decode step cannot wait for.
A *tripwire* is a quick test of whether a new snapshot is needed. So there are three checks:

    check_fully     a snapshot; for each call that takes a prompt, and for each export
    check_quickly   the whole tripwire; for a call that decodes one token, and after ``generate``
    check_step      one section of the tripwire; for each step of the engine
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...runtime import Weights
from ..decoder import CallModel, Decoder
from ..hf import bookkeeping
from ..hf.adapt import as_decoder
from .snapshot import Entry, Kind, ModelReader, Place, Snapshot
from .values import Describer, identity

Agrees = Callable[[Decoder], bool]  # runs a model, and says whether it gives the graph's logits


class ModelWatch:
    """Raises ``ValueError`` from its checks while the model differs from its graph."""

    def __init__(
        self,
        model: nn.Module,
        call: CallModel | None,
        agrees: Agrees,
        *,
        shared: Sequence[Tensor] = (),
        keep_model: bool = False,
    ) -> None:
        """``shared`` has the tensors whose edits the graph follows.

        ``keep_model`` keeps a wrapper that was made just for ``transform`` at hand to be run.
        Without it, deleting the model frees all of its other weights.
        """
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
        self._model = weakref.ref(model)
        self._kept = model if keep_model else None
        self._call = call
        self._agrees = agrees
        self._lock = threading.RLock()
        self._reader = ModelReader(model, shared, call)
        with torch.no_grad():
            self._captured, self._tripwire = self._reader.read()
        self._latest = self._captured
        self._refusal: str | None = None

    def check_fully(self) -> None:
        """Compare every value, which takes about as long as reading the weights once."""
        self._refresh()
        self._raise_if_changed()

    def check_quickly(self) -> None:
        """Compare every module, but only a few bytes of each tensor."""
        if self._refusal or self._tripwire.is_tripped():
            self.check_fully()

    def check_step(self) -> None:
        """Compare the next few modules, so that a change during a long reply stops it soon."""
        if self._refusal or self._tripwire.is_next_section_tripped():
            self.check_fully()

    def following(self, weights: Weights) -> Weights:
        """Return weights whose version and fingerprint follow the edits to the shared tensors."""
        at_version = functools.lru_cache(1)(lambda version: weights.fingerprint())

        def version() -> int:
            """Return 0 for the captured values, so that undoing an edit revives earlier caches."""
            return self._latest.shared_values - self._captured.shared_values

        def fingerprint() -> str:
            checked = version()  # the caller has compared a cache with this
            self._refresh()
            if version() != checked:
                raise ValueError("the model's weights have changed since this cache was made")
            return at_version(checked)

        return Weights(fingerprint, version, weights.behaviour)

    def _raise_if_changed(self) -> None:
        if self._refusal:
            raise ValueError(
                f"the model has changed since it was transformed: {self._refusal}. Undo that, or "
                "transform it again"
            )

    @torch.no_grad()
    def _refresh(self) -> None:
        with self._lock:
            snapshot, tripwire = self._reader.read()
            if snapshot != self._latest:
                self._refusal = self._judge(snapshot)
            self._latest = snapshot
            self._tripwire = tripwire

    def _judge(self, snapshot: Snapshot) -> str | None:
        """Return what has changed, or None if the graph is still the model."""
        places = snapshot.differences(self._captured)
        if not places:
            return None
        before = self._captured.entries
        now = snapshot.entries
        # The message names the first place. One that had changed by the last check is less likely
        # the cause, and goes last.
        places.sort(key=lambda place: now.get(place) == self._latest.entries.get(place))
        unexplained = [p for p in places if not self._is_incidental(p, before.get(p), now.get(p))]

        def change(place: Place) -> str:
            if place not in before:
                return f"{place} has been added"
            if place not in now:
                return f"{place} has been removed"
            if place.name == "training":
                return f"{place.path or 'it'} is in train mode"
            return f"{place} has been replaced or edited"

        # The bytecode does not show every write, as by `setattr`. So a module's attribute may still
        # be explained below, if a forward pass is seen to write it. Nothing else can be.
        for place in unexplained:
            if (now.get(place) or before[place]).kind is not Kind.ATTRIBUTE:
                return change(place)
        model = self._model()
        if model is None:  # a part of it lives on, but the whole can no longer be run
            return change(unexplained[0]) if unexplained else None

        try:
            copy = as_decoder(model, self._call)
            for path in (place.path for place in places if place.name == "training"):
                copy.model.get_submodule(path).training = model.get_submodule(path).training
            unwritten = {place: _describe_attribute(copy.model, place) for place in unexplained}
            agrees = self._agrees(copy)
        except Exception:  # the model ran when it was captured, so the change has broken it
            return change((unexplained or places)[0])
        for place, description in unwritten.items():
            if _describe_attribute(copy.model, place) == description:
                return change(place)
        return None if agrees else change(places[0])

    def _is_incidental(self, place: Place, before: Entry | None, now: Entry | None) -> bool:
        """Return whether running the model may have made a difference. Its logits then decide."""
        code = self._reader.code
        entries = [entry for entry in (before, now) if entry is not None]
        if any(entry.kind is Kind.STRUCTURE for entry in entries):
            return place.name in code.assigned - {"forward"}  # BigBird swaps its own attention
        is_unread = place.name not in code.mentioned
        if entries[0].kind is Kind.SETTING:
            return place.name in bookkeeping.SETTINGS or (is_unread and before is None)
        if place.name == "training" or place.name in code.assigned:
            return True
        if any(entry.is_collection for entry in entries):
            return True
        # A buffer may be read under a computed name.
        was_tensor = before is not None and before.is_tensor
        return entries[0].kind is Kind.ATTRIBUTE and is_unread and not was_tensor


def _describe_attribute(model: nn.Module, place: Place) -> object:
    """Return a description that differs once a forward pass has written the attribute."""
    value = getattr(model.get_submodule(place.path), place.name, None)
    describer = Describer(dict(model.named_modules()), shared=())
    form = describer.describe(value)
    return form, list(map(identity, describer.unshared))
