"""``sh-compile export``: write a folder of standard ONNX."""

import contextlib
from argparse import Namespace

from ..api import build_and_export
from ..integrations.hub import find_tokenizer
from ..integrations.model import BudgetedModel
from ..loading import is_compiled_folder
from ..loading.with_torch import open_budgeted
from ..progress import stage
from . import save
from .options import load_options


def run(args: Namespace) -> None:
    if is_compiled_folder(args.model):
        raise ValueError(
            f"{args.model} is a saved or exported folder, but export needs the original"
        )
    options = load_options(args, backend="eager")
    with contextlib.ExitStack() as converting:

        def make() -> BudgetedModel:
            lm = open_budgeted(args.model, options, repack=False, with_encoder=True)
            converting.enter_context(stage("Converting to ONNX and verifying"))
            return lm

        build_and_export(make, args.output, find_tokenizer(args.model, args.trust_remote_code))
    save.announce(args.output)
