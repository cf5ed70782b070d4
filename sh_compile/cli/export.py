"""``sh-compile export``: write a folder of standard ONNX."""

import contextlib
from argparse import Namespace

from ..api import export_made
from ..integrations.loading import find_tokenizer
from ..integrations.model import BudgetedModel
from ..progress import stage
from . import models, save


def run(args: Namespace) -> None:
    settings = models.settings_of(args, backend="eager")
    with contextlib.ExitStack() as converting:

        def make() -> BudgetedModel:
            lm = models.load_transformed(args, settings, repack=False)
            converting.enter_context(stage("Converting to ONNX and verifying"))
            return lm

        export_made(make, args.output, find_tokenizer(args.model, args.trust_remote_code))
    save.announce(args.output)
