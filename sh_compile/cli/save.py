"""``sh-compile save``: write a folder with the graph, its weights and compiled code."""

from argparse import Namespace

from ..integrations import loading
from ..layout.formats.folders import check_replaceable, read_manifest
from ..progress import say
from ..report import format_bytes
from . import folders, models


def run(args: Namespace) -> None:
    check_replaceable(args.output)
    if folders.is_ours(args.model):  # to compile it for this machine
        lm = models.load_folder(args)
    else:
        lm = models.load_transformed(args, models.settings_of(args))
    lm.save_pretrained(args.output, loading.find_tokenizer(args.model, args.trust_remote_code))
    announce(args.output)


def announce(folder: str) -> None:
    manifest = read_manifest(folder)
    size, cache = map(format_bytes, (sum(manifest.files.values()), manifest.report.cache_bytes))
    say(f"Wrote {folder}: {size} in {manifest.dtype}; its cache takes {cache} a sequence")
    if not any("tokenizer" in name for name in manifest.files):
        say("The model has no tokenizer, so the folder has none")
