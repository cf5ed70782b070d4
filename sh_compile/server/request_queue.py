"""Connects HTTP's event loop with the model's thread: requests go one way, and tokens the other."""

import asyncio
import contextlib
import itertools
import queue
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from ..generation import ConstraintError, Event, Failure, Request, TokenOutput
from .errors import ApiError, RequestFailedError


class Abort(NamedTuple):
    """Tells the scheduler that a request has had its response, or that its client has left."""

    request_id: int


Command = Request | Abort


class _Listener(NamedTuple):
    loop: asyncio.AbstractEventLoop
    events: asyncio.Queue[Event | None]  # None once the request is closed
    tenant: str


class RequestQueue:
    """The HTTP requests that are in hand, each with a queue for its events."""

    def __init__(self) -> None:
        self._commands = queue.SimpleQueue[Command]()
        self._ids = itertools.count()
        self._listeners: dict[int, _Listener] = {}

    def __len__(self) -> int:
        return len(self._listeners)

    # Called in the event loop.

    def count(self, tenant: str) -> int:
        """Return how many of the open requests came with one API key."""
        return sum(listener.tenant == tenant for listener in self._listeners.values())

    def open(self, tenant: str) -> int:
        """Begin an HTTP request, and return its id."""
        request_id = next(self._ids)
        self._listeners[request_id] = _Listener(asyncio.get_running_loop(), asyncio.Queue(), tenant)
        return request_id

    def close(self, request_id: int) -> None:
        """End an HTTP request, and abort whatever is left of it."""
        self._listeners.pop(request_id).events.put_nowait(None)
        self._commands.put(Abort(request_id))

    async def generate(self, requests: Sequence[Request]) -> AsyncIterator[TokenOutput]:
        """Submit the prompts of one HTTP request. Yield tokens until all end, or it is closed."""
        listener = self._listeners.get(requests[0].id)
        if listener is None:
            return
        for request in requests:
            self._commands.put(request)
        unfinished = sum(len(request.choices) for request in requests)
        while unfinished:
            event = await listener.events.get()
            if event is None:
                return
            if isinstance(event, Failure):
                if isinstance(event.error, ConstraintError):
                    raise ApiError(400, str(event.error))
                raise RequestFailedError
            if event.finish_reason is not None:
                unfinished -= 1
            yield event

    # Called in the model's thread.

    def take(self, timeout: float) -> list[Command]:
        """Return all commands that are there, after waiting so many seconds at most for one."""
        commands = []
        with contextlib.suppress(queue.Empty):
            commands.append(self._commands.get(timeout=timeout))
            while True:
                commands.append(self._commands.get_nowait())
        return commands

    def publish(self, event: Event) -> None:
        """Hand an event to its HTTP request, if that is still open."""
        listener = self._listeners.get(event.request_id)
        if listener is not None:
            listener.loop.call_soon_threadsafe(listener.events.put_nowait, event)
