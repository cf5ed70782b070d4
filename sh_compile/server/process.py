"""The server's two threads. The model keeps the one that loaded it, as CUDA graphs need."""

import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from .exchange import Exchange, News
from .scheduler import Scheduler

HEARTBEAT = 0.5  # seconds; idle ranks hear from the first one so often
SIGNALS = signal.SIGINT, signal.SIGTERM

Broadcast = Callable[[list[News] | None], list[News] | None]  # from the first rank; None is the end


def serve(
    app: FastAPI,
    listener: socket.socket,
    scheduler: Scheduler,
    exchange: Exchange,
    broadcast: Broadcast,
) -> None:
    """Until a signal has come, and the requests in hand have been answered."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
    for number in SIGNALS:
        signal.signal(number, server.handle_exit)
    http = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    http.start()

    def news() -> list[News] | None:
        return broadcast(exchange.take(HEARTBEAT * scheduler.is_idle) if http.is_alive() else None)

    run(scheduler, news)


def follow(scheduler: Scheduler, broadcast: Broadcast) -> None:
    """Take the first rank's steps. A signal reaches that one too, and it says when to end."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    run(scheduler, lambda: broadcast(None))


def run(scheduler: Scheduler, news: Callable[[], list[News] | None]) -> None:
    for items in iter(news, None):
        for item in items:
            scheduler.drop(item) if isinstance(item, int) else scheduler.add(item)
        scheduler.round()
