"""Between HTTP's event loop and the model's thread: work goes one way, and tokens the other."""

import asyncio
import contextlib
import itertools
import queue
from collections.abc import AsyncIterator, Sequence

from .scheduler import Event, Failure, Token, Work

News = Work | int  # or the number of a request that is over


class RequestFailedError(Exception):
    def __str__(self) -> str:
        return "the model failed on this request; the server's log says where"


class Exchange:
    def __init__(self) -> None:
        self._news = queue.SimpleQueue[News]()
        self._numbers = itertools.count()
        self._open: dict[int, tuple[asyncio.AbstractEventLoop, asyncio.Queue[Event | None]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    # In the event loop.

    def open(self) -> int:
        self._open[request := next(self._numbers)] = asyncio.get_running_loop(), asyncio.Queue()
        return request

    def close(self, request: int) -> None:
        _, events = self._open.pop(request)
        events.put_nowait(None)
        self._news.put(request)

    async def answer(self, works: Sequence[Work]) -> AsyncIterator[Token]:
        """The tokens of one request's replies, until all have ended or it is closed."""
        if works[0].request not in self._open:
            return
        _, events = self._open[works[0].request]
        left = sum(len(w.choices) for w in works)
        for work in works:
            self._news.put(work)
        while left and (event := await events.get()) is not None:
            if isinstance(event, Failure):
                raise RequestFailedError
            left -= event.ended_by is not None
            yield event

    # In the model's thread.

    def take(self, patience: float) -> list[News]:
        """All that is there, after waiting so many seconds at most for the first."""
        news = []
        with contextlib.suppress(queue.Empty):
            news.append(self._news.get(timeout=patience))
            while True:
                news.append(self._news.get_nowait())
        return news

    def tell(self, event: Event) -> None:
        if (listener := self._open.get(event.request)) is not None:
            loop, events = listener
            loop.call_soon_threadsafe(events.put_nowait, event)
