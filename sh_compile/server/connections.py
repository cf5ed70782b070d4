"""uvicorn's server, with a limit on how long a client can keep it waiting.

uvicorn itself waits for ever for the rest of a body, and for a client to read its response. Such a
client would hold its place in the queue, and keep the server from stopping.
"""

import asyncio
import socket
import time
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import FastAPI

PATIENCE = 60.0  # seconds
PATIENCE_WHEN_STOPPING = 3.0
CHECK_INTERVAL = 0.1


@dataclass
class _Wait:
    """The server has been waiting for one request's client ever since some time."""

    cycle: object  # uvicorn's object for the request
    since: float
    unsent: int = 0  # bytes of the response, at the last check


class HttpServer(uvicorn.Server):
    """Serves an application, and drops the connections of clients that have stalled."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, ws="none"))
        self._waits: dict[Any, _Wait] = {}  # by connection

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._watch())
        try:
            await super().serve(sockets)
        finally:
            watchdog.cancel()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            waiting = filter(_waits_for_client, self.server_state.connections)
            self._waits = {connection: self._updated_wait(connection) for connection in waiting}
            patience = PATIENCE_WHEN_STOPPING if self.should_exit else PATIENCE
            for connection, wait in self._waits.items():
                if time.monotonic() - wait.since > patience:
                    connection.transport.abort()

    def _updated_wait(self, connection: Any) -> _Wait:
        """A client that reads, however slowly, gets more time, unless the server is stopping."""
        wait = self._waits.get(connection)
        unsent = connection.transport.get_write_buffer_size()
        if wait is None or wait.cycle is not connection.cycle:
            wait = _Wait(connection.cycle, since=time.monotonic())
        elif unsent < wait.unsent and not self.should_exit:
            wait.since = time.monotonic()
        wait.unsent = unsent
        return wait


def _waits_for_client(connection: Any) -> bool:
    """Whether a request's body is incomplete, or the client has no room for more of a response."""
    cycle = connection.cycle
    is_receiving = cycle is not None and cycle.more_body and not cycle.response_complete
    return is_receiving or connection.transport.get_write_buffer_size() > 0
