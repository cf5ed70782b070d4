"""The ``sh-compile`` command. Each subcommand is ``run`` in the module of its name."""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ..errors import first_line
from ..progress import IN_LOGS
from .parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    return run(build_parser().parse_args(argv))


def run(args: Namespace) -> int:
    """Run a parsed command. An error becomes one message and an exit status."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    previous = IN_LOGS.set(True)
    try:
        # Imported late, so that --help need not wait for torch.
        command = importlib.import_module(f".{args.command}", __name__)
        command.run(args)
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT, as a shell reports it
    except BrokenPipeError:  # such as `| head`
        # Or Python would fail again, as it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except (ValueError, ImportError, OSError, MemoryError, RuntimeError) as error:
        if args.debug:
            raise
        # Our own messages are written for the user. Those of libraries can run to pages.
        is_ours = isinstance(error, ValueError | ImportError)
        message = str(error) if is_ours else first_line(error)
        print(f"sh-compile: error: {message}", file=sys.stderr)
        return 1
    finally:
        IN_LOGS.reset(previous)
    return 0
