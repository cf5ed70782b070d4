"""The ``sh-compile`` command."""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from ..errors import first_line
from ..progress import IN_LOGS
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    return run(build_parser().parse_args(argv))


def run(args: Namespace) -> int:
    """Run a parsed command. An error becomes one message and an exit status."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    shown = IN_LOGS.set(True)
    try:
        # Imported late, so that --help need not wait for torch.
        importlib.import_module(f".{args.command}", __name__).run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, ImportError, OSError, MemoryError, RuntimeError) as error:
        if args.debug:
            raise
        ours = isinstance(error, ValueError | ImportError)
        print(f"sh-compile: error: {error if ours else first_line(error)}", file=sys.stderr)
        return 1
    finally:
        IN_LOGS.reset(shown)
    return 0
