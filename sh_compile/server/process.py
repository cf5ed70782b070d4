"""The server's two threads: HTTP's, and the model's, which runs the scheduler.

The model keeps the thread that loaded it, as CUDA graphs need. With tensor parallelism only the
first rank has HTTP, and it broadcasts each step's commands to the others.
"""

import logging
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable

from fastapi import FastAPI

from ..generation import PREFILL_CHUNK, CachePool, ConstraintError, Event, Failure, Scheduler
from ..loading import LoadedModel
from ..memory import release_freed_memory
from .connections import HttpServer
from .request_queue import Abort, Command, RequestQueue

HEARTBEAT = 0.5  # seconds; idle ranks hear from the first one so often
SIGNALS = signal.SIGINT, signal.SIGTERM

# Gives every rank the first rank's commands. None tells them to stop.
Broadcast = Callable[[list[Command] | None], list[Command] | None]


def new_scheduler(
    model: LoadedModel, pool: CachePool, *, is_sharded: bool, speculate: bool = True
) -> Scheduler:
    """Return a scheduler whose engine has run every kind of step, so that no request compiles."""
    engine = model.engine
    evicts_twice = max([PREFILL_CHUNK, *engine.budgets]) + engine.layout.chunk + 1
    pool.warm_up(min(evicts_twice, engine.bounds.longest or sys.maxsize), speculate=speculate)
    return Scheduler(engine, pool, model.reply_factory, isolate_failures=not is_sharded)


def serve(
    app: FastAPI,
    listener: socket.socket,
    scheduler: Scheduler,
    queue: RequestQueue,
    broadcast: Broadcast,
) -> None:
    """Serve until a signal has come, and the requests in hand have been answered."""
    server = HttpServer(app)
    for number in SIGNALS:
        signal.signal(number, server.handle_exit)
    http = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    http.start()

    def next_commands() -> list[Command] | None:
        if not http.is_alive():
            return broadcast(None)
        return broadcast(queue.take(timeout=0 if scheduler.has_work else HEARTBEAT))

    run_scheduler(scheduler, next_commands, queue.publish)


def follow(scheduler: Scheduler, broadcast: Broadcast) -> None:
    """Take the first rank's steps. A signal reaches that one too, and it says when to stop."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    run_scheduler(scheduler, lambda: broadcast(None), publish=lambda event: None)


def run_scheduler(
    scheduler: Scheduler,
    next_commands: Callable[[], list[Command] | None],
    publish: Callable[[Event], None],
) -> None:
    """Carry out commands and take steps in turn, until ``next_commands`` returns None."""
    for commands in iter(next_commands, None):
        for command in commands:
            if isinstance(command, Abort):
                scheduler.abort(command.request_id)
            else:
                scheduler.add(command)
        had_work = scheduler.has_work
        for event in scheduler.step():
            if isinstance(event, Failure) and not isinstance(event.error, ConstraintError):
                _log(event.error)
            publish(event)
        if had_work and not scheduler.has_work:
            release_freed_memory()


def _log(error: Exception) -> None:
    """Log where an error happened, but not its message, which might quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("%s while answering:\n%s", type(error).__name__, where)
