"""``sh-compile export``: write a folder of standard ONNX."""

import functools
from argparse import Namespace

from ..api import build_and_export
from ..backends.onnx.form import check_per_channel
from ..integrations.hub import find_tokenizer
from ..loading import is_compiled_folder
from ..loading.with_torch import open_budgeted
from . import save
from .options import load_options


def run(args: Namespace) -> None:
    if is_compiled_folder(args.model):
        raise ValueError(
            f"{args.model} is a saved or exported folder, but export needs the original"
        )
    options = load_options(args, backend="eager")
    if args.per_channel:  # before time is spent
        check_per_channel(args.weight_bits, "float16" if args.dtype == "float16" else "float32")
    build = functools.partial(open_budgeted, args.model, options, repack=False, with_encoder=True)
    tokenizer = find_tokenizer(args.model, args.trust_remote_code)
    build_and_export(build, args.output, tokenizer, per_channel=args.per_channel)
    save.announce(args.output)
