"""``optimum-cli export sh-compile``. Installed as a module of ``optimum.commands.register``."""

from argparse import ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo
from optimum.commands.export.base import ExportCommand

from sh_compile import cli
from sh_compile.cli.arguments import add_export


class ShCompileExportCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(
        name="sh-compile", help="Export a decoder with a fixed-budget KV cache to ONNX."
    )

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        add_export(parser)

    def run(self) -> None:
        raise SystemExit(cli.run(self.args))


REGISTER_COMMANDS = [(ShCompileExportCommand, ExportCommand)]
