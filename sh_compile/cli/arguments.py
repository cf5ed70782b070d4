"""The arguments of ``sh-compile``: their types, the groups that commands share, and each command's.

Those of ``eval`` are in ``eval_arguments.py``, and ``parser.py`` joins the commands into a parser.
Nothing here imports torch, so ``--help`` answers at once. argparse shows a type function's name in
its errors ("invalid port value"), which is why those have the names of nouns.
"""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

BUDGET_HELP = (
    "slots for each KV head; or one number a layer, joined by ':'; a size such as 64MiB; a share "
    "of the context such as 0.2; ramp:SLOTS; "
    "or a plan from `calibrate` (default: a fifth of the context, 128 to 4096)"
)


def budget(text: str) -> int | float | str | list[int]:
    """Parse a share, a number of slots, or one a layer. The compiler parses any other text."""
    if re.fullmatch(r"\d*\.\d+", text):  # 0.2
        return float(text)
    if re.fullmatch(r"[-+]?\d+", text):  # 512
        return int(text)
    if re.fullmatch(r"\d+(:\d+)+", text):  # 256:512:512
        return [int(slots) for slots in text.split(":")]
    return text


def bits(text: str) -> int | None:
    if text not in ("none", "8", "4"):
        raise ArgumentTypeError(f"must be none, 8 or 4, not {text!r}")
    return None if text == "none" else int(text)


def at_least(least: int) -> Callable[[str], int]:
    """Return the type of an integer argument that has a lower bound."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def size(text: str) -> int:
    """Parse a size such as 2GiB into bytes."""
    from ..layout.budget import parse_size  # which --help need not wait for

    num_bytes = parse_size(text)
    if not num_bytes:
        raise ArgumentTypeError(f"must be a size such as 2GiB, not {text!r}")
    return num_bytes


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def several(convert: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Return the type of a comma-separated list, whose items ``convert`` parses."""
    return lambda text: [convert(part) for part in text.split(",")]


def add_trust_native(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust-native",
        action="store_true",
        help="run a saved folder's compiled code even if you have not built it",
    )


def add_model(parser: ArgumentParser, *, accepts_compiled: bool = False) -> None:
    """Add MODEL and how to load it. With ``accepts_compiled`` it may be one of our own folders."""
    also = ", or a saved or exported one" if accepts_compiled else ""
    parser.add_argument("model", metavar="MODEL", help=f"a hub id or a model's folder{also}")
    if accepts_compiled:
        parser.add_argument(
            "--modified", action="store_true", help="accept an export whose graphs you have changed"
        )
        add_trust_native(parser)
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help="default: float32"
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda, cuda:1, ...")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    parser.add_argument("--chunk", type=at_least(1), help="slots freed at a time")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")


def add_policy(parser: ArgumentParser) -> None:
    parser.add_argument("--policy", help="merge (default), scissorhands, h2o or window")


def add_recall(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--recall",
        action=BooleanOptionalAction,
        help="bring evicted text back when it is needed (default: wherever the model can)",
    )


def add_weight_bits(parser: ArgumentParser) -> None:
    parser.add_argument("--weight-bits", type=bits, help="store the weights in 8 or 4 bits")


def add_compile_options(parser: ArgumentParser) -> None:
    """Add the flags that stand for arguments of ``transform``."""
    parser.add_argument("--budget", type=budget, help=BUDGET_HELP)
    add_policy(parser)
    parser.add_argument("--kv-bits", type=bits, help="store keys and values in 8 or 4 bits")
    add_weight_bits(parser)
    add_recall(parser)


def add_runtime_options(parser: ArgumentParser) -> None:
    """Add the flags that choose the back end, turn drafts off, and shard the model."""
    parser.add_argument(
        "--speculate",
        action=BooleanOptionalAction,
        help="guess the next tokens from the text so far, and verify them in one step "
        "(default: where that is faster)",
    )
    parser.add_argument(
        "--backend", help="inductor (default), eager, or another of torch.compile's"
    )
    parser.add_argument(
        "--tensor-parallel", action="store_true", help="shard over torchrun's processes"
    )
    parser.add_argument(
        "--timeout",
        type=at_least(1),
        default=120,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: 120)",
    )


def add_serve(parser: ArgumentParser) -> None:
    add_model(parser, accepts_compiled=True)
    add_compile_options(parser)
    add_runtime_options(parser)
    capacity = parser.add_mutually_exclusive_group()
    parser.add_argument("--no-pin", action="store_true", help="let system messages be evicted")
    capacity.add_argument(
        "--memory", type=size, metavar="SIZE", help="for the caches, such as 2GiB"
    )
    capacity.add_argument(
        "--max-batch", type=at_least(1), default=8, help="replies at a time (default: 8)"
    )
    parser.add_argument(
        "--max-queue", type=at_least(0), default=64, help="requests that may wait (default: 64)"
    )
    parser.add_argument(
        "--max-body", type=size, default="4MiB", metavar="SIZE", help="default: 4MiB"
    )
    parser.add_argument(
        "--max-new-tokens", type=at_least(1), default=4096, help="of any reply (default: 4096)"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)"
    )
    parser.add_argument(
        "--port", type=port, default=8000, help="0 for any free one (default: 8000)"
    )
    access = parser.add_mutually_exclusive_group()
    access.add_argument(
        "--api-key",
        action="append",
        help="that clients must give; repeat it for clients that must share nothing (default: "
        "$SH_COMPILE_API_KEY, and the words of $SH_COMPILE_API_KEYS)",
    )
    access.add_argument("--no-api-key", action="store_true", help="answer anyone, on any address")
    parser.add_argument("--name", help="of the model in requests (default: MODEL)")


def add_passages(parser: ArgumentParser, which_budget: str) -> None:
    """Add the text to measure on, and how to cut it. ``which_budget`` goes into the help."""
    parser.add_argument("--text", required=True, metavar="FILE")
    length = f"of a passage (default: 5 times {which_budget})"
    parser.add_argument("--length", type=at_least(4), help=length)
    parser.add_argument("--passages", type=at_least(1), default=6, help="default: 6")


def add_export(parser: ArgumentParser) -> None:
    """Add the arguments of ``export``, which the plugin for ``optimum-cli`` has too."""
    add_model(parser)
    add_compile_options(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    parser.add_argument(
        "--per-channel",
        action="store_true",
        help="with --weight-bits 8: faster on a CPU, a little less precise, and not for a GPU",
    )
    parser.set_defaults(command="export")


def add_generate(parser: ArgumentParser) -> None:
    add_model(parser, accepts_compiled=True)
    add_compile_options(parser)
    parser.add_argument("--prompt", help="follows the file's text, if there is one")
    parser.add_argument(
        "--prompt-file", metavar="FILE", help="UTF-8 or UTF-16; - is standard input"
    )
    parser.add_argument(
        "--system", metavar="TEXT", help="comes first, and is pinned as far as it fits"
    )
    parser.add_argument(
        "--chat", action="store_true", help="a line of input is a turn, /retry or /edit TEXT"
    )
    parser.add_argument("--json-schema", metavar="FILE", help="that each answer must fit")
    parser.add_argument(
        "--tools",
        metavar="FILE",
        help="a JSON list as in OpenAI's API. A call is printed as a line of JSON, and the next "
        "line of input is its result",
    )
    parser.add_argument(
        "--tool-choice", metavar="CHOICE", help="auto (default), required, none or a tool's name"
    )
    parser.add_argument(
        "--chat-template-kwargs", metavar="JSON", help="""such as '{"enable_thinking": false}'"""
    )
    parser.add_argument("--max-new-tokens", type=at_least(1), default=128, help="default: 128")
    parser.add_argument(
        "--temperature", type=float, help="0 is greedy (default: the model's setting)"
    )
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int)
    add_runtime_options(parser)


def add_inspect(parser: ArgumentParser) -> None:
    add_model(parser)
    add_compile_options(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--graph",
        nargs="?",
        const="both",
        choices=("before", "after", "both"),
        help="print the graph before and after rewriting",
    )
    parser.add_argument("--text", metavar="FILE", help="measure the persistence ratio on this text")
    parser.add_argument(
        "--length", type=at_least(4), help="tokens of it to use (default: 5 budgets)"
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="retention.png",
        metavar="FILE",
        help="draw what each layer keeps (default: retention.png)",
    )


def add_save(parser: ArgumentParser) -> None:
    add_model(parser)
    add_compile_options(parser)
    parser.add_argument("--backend", help="inductor (default), or eager to compile nothing")
    add_trust_native(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")


def add_accept(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a saved or exported one")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")


def add_calibrate(parser: ArgumentParser) -> None:
    add_model(parser)
    add_policy(parser)
    add_passages(parser, "the budget")
    parser.add_argument(
        "--budget", type=at_least(1), help="the mean number of slots for each KV head"
    )
    parser.add_argument(
        "-o", "--output", default="plan.json", metavar="FILE", help="default: plan.json"
    )
