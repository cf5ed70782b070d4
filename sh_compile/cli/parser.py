"""The parser of ``sh-compile``: the list of its commands, each with its arguments."""

from argparse import ArgumentParser

from .arguments import (
    add_accept,
    add_calibrate,
    add_export,
    add_generate,
    add_inspect,
    add_save,
    add_serve,
)
from .eval_arguments import add_eval

# Each command's name, the function that adds its arguments, and its description.
COMMANDS = {
    "generate": (add_generate, "continue a prompt, or hold a conversation"),
    "serve": (add_serve, "answer requests in OpenAI's format over HTTP"),
    "inspect": (add_inspect, "show what the compiler finds in a model"),
    "export": (add_export, "write a folder of standard ONNX"),
    "save": (add_save, "write a folder with the graph, its weights and compiled code"),
    "accept": (add_accept, "record your edits to a folder's template, tokenizer or settings"),
    "eval": (add_eval, "measure what eviction costs on your text"),
    "calibrate": (add_calibrate, "spread a mean budget over layers and heads"),
}


def build_parser() -> ArgumentParser:
    """Return the parser of ``sh-compile``. It puts the command's name in ``args.command``."""
    parser = ArgumentParser(
        prog="sh-compile", description="Give a decoder a fixed-budget KV cache."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, description) in COMMANDS.items():
        add_arguments(commands.add_parser(name, help=description, description=description))
    return parser
