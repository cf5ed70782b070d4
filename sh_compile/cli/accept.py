"""``sh-compile accept``: record the edits to a folder's template, tokenizer or settings."""

from argparse import Namespace

from ..loading import accept_edits
from ..progress import say


def run(args: Namespace) -> None:
    differences = accept_edits(args.folder)
    for name, how in differences.items():
        say(f"Accepted: {name} {how}")
    if not differences:
        say(f"Nothing has been edited in {args.folder}")
