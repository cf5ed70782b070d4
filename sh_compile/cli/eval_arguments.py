"""The arguments of ``sh-compile eval``. Nothing here imports torch, so ``--help`` is quick."""

from argparse import ArgumentParser

from .arguments import (
    add_model,
    add_recall,
    add_weight_bits,
    at_least,
    bits,
    budget,
    several,
)


def add_eval(parser: ArgumentParser) -> None:
    add_model(parser, accepts_compiled=True)
    parser.add_argument("--text", metavar="FILE", help="to measure perplexity and facts on")
    parser.add_argument(
        "--length", type=at_least(4), help="of a passage (default: 5 times the first budget)"
    )
    parser.add_argument("--passages", type=at_least(1), default=6, help="default: 6")
    parser.add_argument(
        "--chats",
        metavar="FILE",
        help="JSON or JSON Lines; show the replies that differ from the full cache's",
    )
    parser.add_argument(
        "--max-new-tokens", type=at_least(1), default=128, help="of a chat's reply (default: 128)"
    )
    for flag, plural, convert in (
        ("--budget", "--budgets", budget),
        ("--policy", "--policies", str),
        ("--kv-bits", "--bits", bits),
    ):
        parser.add_argument(
            flag,
            plural,
            type=several(convert),
            nargs="+",
            action="extend",
            help="one or more, as for generate",
        )
    parser.add_argument(
        "--facts", type=at_least(0), default=12, help="to plant, two a passage (default: 12)"
    )
    add_recall(parser)
    add_weight_bits(parser)
    parser.add_argument(
        "--tasks",
        type=several(str),
        metavar="NAMES",
        help="questions to ask: all, or some of facts, reworded, look-alike, chain, "
        "quotation, count, summary (default: facts, with --recall)",
    )
    parser.add_argument("--squad", metavar="FILE", help="also ask a SQuAD-style file")
    parser.add_argument("--cases", type=at_least(1), default=20, help="of each task (default: 20)")
    parser.add_argument(
        "--task-lengths",
        type=several(at_least(4)),
        metavar="TOKENS",
        help="of the documents to ask about (default: that of a passage)",
    )
    parser.add_argument(
        "--plot-recall",
        nargs="?",
        const="recall.png",
        metavar="FILE",
        help="draw recall by depth and length (default: recall.png)",
    )
    parser.add_argument(
        "--reference", metavar="MODEL", help="the original of a saved or exported folder"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON (default: print it)"
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="quality.png",
        metavar="FILE",
        help="draw quality against bytes (default: quality.png)",
    )
