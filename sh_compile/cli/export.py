"""``sh-compile export``: write a folder of standard ONNX."""

from argparse import Namespace
from pathlib import Path

from ..api import export_onnx
from ..errors import import_extra
from ..integrations.loading import find_tokenizer
from ..layout.formats.manifest import check_replaceable
from ..report import format_bytes
from . import models
from .display import say, stage


def run(args: Namespace) -> None:
    settings = models.settings_of(args, backend="eager")
    import_extra("onnxruntime", "onnx")
    check_replaceable(args.output)
    lm = models.load_transformed(args, settings)
    if (tokenizer := find_tokenizer(args.model, args.trust_remote_code)) is None:
        say(f"{args.model} has no tokenizer, so the export will have none")
    with stage("Converting to ONNX and verifying"):
        export_onnx(lm, args.output, tokenizer)
    size = sum(path.stat().st_size for path in Path(args.output).rglob("*"))
    cache = format_bytes(lm.report.cache_bytes)
    say(f"Wrote {args.output}: {format_bytes(size)}; its cache takes {cache} a sequence")
