"""Time several processes that take turns, so that a slow minute of the machine slows them all.

A process works in stages. It calls ``Stages.end`` after each, and the next begins when all the
others have ended theirs. While one has its turn the others are stopped, and their clocks too.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable


class Stages:
    """The timed process's side."""

    def __init__(self) -> None:
        self.channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # libraries may print what they like

    def end(self, **result: float) -> None:
        print(json.dumps(result), file=self.channel, flush=True)
        sys.stdin.readline()


class Timed:
    """A process. ``seconds`` has an entry for each stage begun; ``result`` is what it reported."""

    def __init__(self, command: Iterable[object], environment: dict[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            text=True,
            bufsize=1,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
        )
        self.seconds = [0.0]
        self.result = {}

    def begin(self) -> None:
        self.seconds.append(0.0)
        self.process.stdin.write("\n")

    def run(self, turn: float | None = None) -> bool:
        """Let it work for one turn, and return whether its stage is over."""
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        over = bool(select.select([self.process.stdout], [], [], turn)[0])
        self.seconds[-1] += time.perf_counter() - start
        self.process.send_signal(signal.SIGSTOP)
        if over and (line := self.process.stdout.readline()):
            self.result |= json.loads(line)
        elif over:
            self.log.seek(0)
            self.result["error"] = ["it was killed", *self.log.read().strip().splitlines()][-1]
        return over

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.log.close()


def take_turns(processes: Iterable[Timed], turn: float | None) -> None:
    """Run the next stage of all, for ``turn`` seconds at a time."""
    working = [process for process in processes if "error" not in process.result]
    for process in working:
        process.begin()
    while working:
        working = [process for process in working if not process.run(turn)]
