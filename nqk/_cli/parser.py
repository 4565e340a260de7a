"""The top-level parser. Each command is a module with `add_parser`, listed here."""

import argparse
from typing import NoReturn

import nqk
from nqk._cli import compare, modelfile, quantize, report, run, warmup
from nqk._errors import printable

_COMMANDS = (quantize, report, compare, modelfile, run, warmup)


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.endswith("DESTINATION"):  # `--calibrate` may have taken one for its text.
            message += "; name the source and the destination before any option"
        self.exit(2, f"nqk: error: {printable(message)} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(prog="nqk", description=nqk.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"nqk {nqk.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    for subparser in commands.choices.values():
        subparser.set_defaults(refuse=subparser.error)
    return parser
