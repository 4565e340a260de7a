"""The `nqk` command: runs one subcommand, and turns whatever ends it into an exit status."""

import errno
import io
import os
import sys
from collections.abc import Sequence

from nqk._cli.interrupts import prompt_interrupts
from nqk._cli.lifetime import run_briefly
from nqk._errors import SPELLING, HubUnreachableError, MissingExtraError, OptionError, printable

_FAILED, _NO_NETWORK, _INTERRUPTED, _CLOSED_PIPE = 1, 3, 130, 141
_NO_MEMORY = "out of memory; free some, and run this again"
_ADVICE: dict[int | None, str] = {
    errno.ENOENT: "; check the path",
    errno.EACCES: "; check its permissions and its folder's",
    errno.ENOTDIR: "; check the path",
    errno.EEXIST: "; write elsewhere",
    errno.EISDIR: "; name a file",
    errno.ENAMETOOLONG: "; choose a shorter one",
    errno.ENOSPC: "; make room, or write to another disk",
    errno.EROFS: "; write elsewhere",
}


def process_main() -> int:
    """`main`, for a process that ends when it returns."""
    return run_briefly(main)


def main(argv: Sequence[str] | None = None) -> int:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed, as by `>&-`.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", closefd=False))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with prompt_interrupts():
            _run(argv)
    except KeyboardInterrupt as error:
        notes = getattr(error.__context__, "__notes__", [])  # `prompt_interrupts` raises anew.
        return _fail("; ".join(["interrupted", *notes]), _INTERRUPTED)
    except BrokenPipeError:
        return _CLOSED_PIPE
    except HubUnreachableError as error:
        return _fail(f"error: {error}", _NO_NETWORK)
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename:
            return _CLOSED_PIPE  # how Windows reports one
        place = f"{error.filename}: " if error.filename else ""
        is_bare = error.filename and error.strerror == os.strerror(error.errno or 0)
        advice = _ADVICE.get(error.errno, "") if is_bare else ""
        return _fail(f"error: {place}{error.strerror or error}{advice}", _FAILED)
    except (ValueError, MemoryError, MissingExtraError) as error:
        return _fail(f"error: {str(error) or _NO_MEMORY}", _FAILED)
    return 0


def _run(argv: Sequence[str] | None) -> None:
    from nqk._cli.flags import spelled
    from nqk._cli.parser import build_parser  # Here, so that Ctrl-C is handled while NumPy loads.
    from nqk._cli.progress import say_compiling
    from nqk._runtime import permission

    spelling = SPELLING.set(spelled)
    try:
        arguments, unknown = build_parser().parse_known_args(argv)
        if unknown:  # argparse would point to the help of `nqk`, and not of the subcommand.
            arguments.refuse(f"unrecognized arguments: {' '.join(unknown)}")
        try:
            with permission.allowed(say_compiling if "is_warmup" not in arguments else None):
                arguments.run(arguments)
        except OptionError as error:
            arguments.refuse(str(error))
    finally:
        SPELLING.reset(spelling)
        _flush_output()


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again as it exits, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(message: str, status: int) -> int:
    print(f"nqk: {printable(message)}", file=sys.stderr)
    return status
