"""`nqk run`: an unmodified script, with each library patched as the script imports it."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import nqk
from nqk._errors import OptionError

# It loads this very nqk, and leaves neither that folder nor the current one on the path.
_START = """\
import sys
sys.flags.safe_path or sys.path.pop(0)
sys.path.insert(0, sys.argv.pop(1))
import nqk
del sys.path[0]
from nqk.compat._script import run_script
run_script()
"""


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "run",
        allow_abbrev=False,
        help="run a Python script with nqk's kernels patched into the libraries that it imports",
        description="Run a script as `python SCRIPT ...` would, and patch gguf, bitsandbytes,"
        " coremltools, Keras and ModelOpt as it imports them. The exit status is the script's.",
    )
    parser.add_argument(
        "words",
        metavar="SCRIPT",
        nargs=argparse.PARSER,  # Unlike a second positional, this keeps a `--` for the script.
        help="a Python file; all that follows it is passed to it",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> NoReturn:
    words = arguments.words[1:] if arguments.words[0] == "--" else arguments.words
    if words[0] in ("python", "python3"):
        raise OptionError(f"`nqk run` takes the place of `{words[0]}`, so leave that word out")
    Path(words[0]).open("rb").close()
    # A new interpreter: this one has loaded NumPy, and handles signals and errors in its own way.
    command = [sys.executable, "-c", _START, str(Path(nqk.__file__).parents[1]), *words]
    if os.name == "posix":
        os.execv(sys.executable, command)
    # Ctrl-C reaches the script too, and is its to answer. A child would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))
