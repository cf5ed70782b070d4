"""How an engine learns that the user's model has changed since its graph was captured."""

from typing import Protocol


class Watch(Protocol):
    """Each method raises a ``ValueError`` if it finds a change that the graph does not follow."""

    def check_step(self) -> None:
        """Look at a small part of the model, which is cheap enough for every decode step."""

    def check_quickly(self) -> None:
        """Look at every module, but only at a few bytes of each tensor."""

    def check_fully(self) -> None:
        """Look at all that can be seen, as at the start of a user's call."""


class NoWatch:
    """The ``Watch`` of a model that cannot change, such as one from a folder."""

    def check_step(self) -> None:
        pass

    def check_quickly(self) -> None:
        pass

    def check_fully(self) -> None:
        pass
