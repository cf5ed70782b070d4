"""``sh-compile save``: write a folder with the graph, its weights and compiled code."""

from argparse import Namespace

from ..integrations.hub import find_tokenizer
from ..layout.formats.folders import check_replaceable, read_manifest
from ..loading.with_torch import open_budgeted
from ..progress import say
from ..report import format_bytes
from .options import load_options


def run(args: Namespace) -> None:
    check_replaceable(args.output)
    # MODEL may be a saved folder, which is then compiled again for this machine.
    lm = open_budgeted(args.model, load_options(args), with_encoder=True)
    lm.save_pretrained(args.output, find_tokenizer(args.model, args.trust_remote_code))
    announce(args.output)


def announce(folder: str) -> None:
    """Tell the user the size of a folder that has been written, and of its cache."""
    manifest = read_manifest(folder)
    size = format_bytes(sum(manifest.files.values()))
    cache = format_bytes(manifest.report.cache_bytes)
    say(f"Wrote {folder}: {size} in {manifest.dtype}; its cache takes {cache} a sequence")
    if not any("tokenizer" in name for name in manifest.files):
        say("The model has no tokenizer, so the folder has none")
