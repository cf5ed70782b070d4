"""The command line's arguments."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from typing import Any

BUDGET = (
    "slots for each KV head; or one number a layer, joined by ':'; a size such as 64MiB; a share "
    "of the context such as 0.2; ramp:SLOTS; "
    "or a plan from `calibrate` (default: a fifth of the context, 128 to 4096)"
)


def budget(text: str) -> int | float | str | list[int]:
    if re.fullmatch(r"\d*\.\d+", text):
        return float(text)
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    return list(map(int, text.split(":"))) if re.fullmatch(r"\d+(:\d+)+", text) else text


def bits(text: str) -> int | None:
    if text not in ("none", "8", "4"):
        raise ArgumentTypeError(f"must be none, 8 or 4, not {text!r}")
    return None if text == "none" else int(text)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def size(text: str) -> int:
    from ..layout.budget import parse_size  # which --help need not wait for

    if not (count := parse_size(text)):
        raise ArgumentTypeError(f"must be a size such as 2GiB, not {text!r}")
    return count


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def several(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [convert(part) for part in text.split(",")]


def add_trust_native(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trust-native",
        action="store_true",
        help="run a saved folder's compiled code even if you have not built it",
    )


def add_model(parser: ArgumentParser, exported: bool = False) -> None:
    also = ", or a saved or exported one" if exported else ""
    parser.add_argument("model", metavar="MODEL", help=f"a hub id or a model's folder{also}")
    if exported:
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


def add_cache(parser: ArgumentParser) -> None:
    parser.add_argument("--budget", type=budget, help=BUDGET)
    add_policy(parser)
    parser.add_argument("--kv-bits", type=bits, help="store keys and values in 8 or 4 bits")
    add_weight_bits(parser)
    add_recall(parser)


def add_running(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", help="inductor (default), eager, or another of torch.compile's")
    add("--tensor-parallel", action="store_true", help="shard over torchrun's processes")
    add(
        "--timeout",
        type=at_least(1),
        default=120,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: 120)",
    )


def add_serve(parser: ArgumentParser) -> None:
    add_model(parser, exported=True)
    add_cache(parser)
    add_running(parser)
    add = parser.add_argument
    fits = parser.add_mutually_exclusive_group().add_argument
    add("--no-pin", action="store_true", help="let system messages be evicted")
    fits("--memory", type=size, metavar="SIZE", help="for the caches, such as 2GiB")
    fits("--max-batch", type=at_least(1), default=8, help="replies at a time (default: 8)")
    add("--max-queue", type=at_least(0), default=64, help="requests that may wait (default: 64)")
    add("--max-body", type=size, default="4MiB", metavar="SIZE", help="default: 4MiB")
    add("--max-new-tokens", type=at_least(1), default=4096, help="of any reply (default: 4096)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=port, default=8000, help="0 for any free one (default: 8000)")
    add("--api-key", help="that clients must give (default: $SH_COMPILE_API_KEY, if it is set)")
    add("--name", help="of the model in requests (default: MODEL)")


def add_passages(parser: ArgumentParser, budget: str) -> None:
    parser.add_argument("--text", required=True, metavar="FILE")
    length = f"of a passage (default: 5 times {budget})"
    parser.add_argument("--length", type=at_least(4), help=length)
    parser.add_argument("--passages", type=at_least(1), default=6, help="default: 6")


def add_export(parser: ArgumentParser) -> None:
    add_model(parser)
    add_cache(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    parser.set_defaults(command="export")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="sh-compile", description="Give a decoder a fixed-budget KV cache."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, description: str) -> ArgumentParser:
        return commands.add_parser(name, help=description, description=description)

    p = command("generate", "continue a prompt, or hold a conversation")
    add_model(p, exported=True)
    add_cache(p)
    p.add_argument("--prompt", help="follows the file's text, if there is one")
    p.add_argument("--prompt-file", metavar="FILE", help="UTF-8 or UTF-16; - is standard input")
    p.add_argument("--system", metavar="TEXT", help="comes first, and is never evicted")
    p.add_argument(
        "--chat", action="store_true", help="a line of input is a turn, /retry or /edit TEXT"
    )
    p.add_argument("--max-new-tokens", type=at_least(1), default=128, help="default: 128")
    p.add_argument("--temperature", type=float, help="0 is greedy (default: the model's setting)")
    p.add_argument("--top-p", type=float)
    p.add_argument("--seed", type=int)
    add_running(p)

    add_serve(command("serve", "answer requests in OpenAI's format over HTTP"))

    p = command("inspect", "show what the compiler finds in a model")
    add_model(p)
    add_cache(p)
    p.add_argument("--json", action="store_true", help="print the report as JSON")
    p.add_argument(
        "--graph",
        nargs="?",
        const="both",
        choices=("before", "after", "both"),
        help="print the graph before and after rewriting",
    )
    p.add_argument("--text", metavar="FILE", help="measure the persistence ratio on this text")
    p.add_argument("--length", type=at_least(4), help="tokens of it to use (default: 5 budgets)")
    p.add_argument(
        "--plot",
        nargs="?",
        const="retention.png",
        metavar="FILE",
        help="draw what each layer keeps (default: retention.png)",
    )

    add_export(command("export", "write a folder of standard ONNX"))

    p = command("save", "write a folder with the graph, its weights and compiled code")
    add_model(p)
    add_cache(p)
    p.add_argument("--backend", help="inductor (default), or eager to compile nothing")
    add_trust_native(p)
    p.add_argument("-o", "--output", required=True, metavar="FOLDER")

    p = command("accept", "record your edits to a folder's template, tokenizer or settings")
    p.add_argument("folder", metavar="FOLDER", help="a saved or exported one")
    p.add_argument("--debug", action="store_true", help="show the traceback of an error")

    p = command("eval", "measure what eviction costs on your text")
    add_model(p, exported=True)
    add_passages(p, "the first budget")
    for name, convert in (("budget", budget), ("policy", str), ("kv-bits", bits)):
        plural = {"budget": "budgets", "policy": "policies", "kv-bits": "bits"}[name]
        p.add_argument(
            f"--{name}",
            f"--{plural}",
            type=several(convert),
            nargs="+",
            action="extend",
            help="one or more, as for generate",
        )
    p.add_argument(
        "--facts", type=at_least(0), default=12, help="to plant, two a passage (default: 12)"
    )
    add_recall(p)
    add_weight_bits(p)
    p.add_argument(
        "--tasks",
        type=several(str),
        metavar="NAMES",
        help="questions to ask: all, or some of facts, reworded, look-alike, chain, "
        "quotation, count, summary (default: facts, with --recall)",
    )
    p.add_argument("--squad", metavar="FILE", help="also ask a SQuAD-style file")
    p.add_argument("--cases", type=at_least(1), default=20, help="of each task (default: 20)")
    p.add_argument(
        "--task-lengths",
        type=several(at_least(4)),
        metavar="TOKENS",
        help="of the documents to ask about (default: that of a passage)",
    )
    p.add_argument(
        "--plot-recall",
        nargs="?",
        const="recall.png",
        metavar="FILE",
        help="draw recall by depth and length (default: recall.png)",
    )
    p.add_argument(
        "--reference", metavar="MODEL", help="the original of a saved or exported folder"
    )
    p.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON (default: print it)"
    )
    p.add_argument(
        "--plot",
        nargs="?",
        const="quality.png",
        metavar="FILE",
        help="draw quality against bytes (default: quality.png)",
    )

    p = command("calibrate", "spread a mean budget over layers and heads")
    add_model(p)
    add_policy(p)
    add_passages(p, "the budget")
    p.add_argument("--budget", type=at_least(1), help="the mean number of slots for each KV head")
    p.add_argument("-o", "--output", default="plan.json", metavar="FILE", help="default: plan.json")
    return parser
