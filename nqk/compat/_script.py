"""The second half of `nqk run`: in a new interpreter, runs a script as `python` would."""

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from nqk.compat._on_import import patch_on_import


def run_script() -> None:
    """`sys.argv[1:]` holds the script and its arguments."""
    del sys.argv[0]
    path = Path(sys.argv[0]).absolute()
    patch_on_import()
    if not sys.flags.safe_path:
        sys.path.insert(0, str(path.resolve().parent))
    # The real __main__, where runpy's would be emptied before threads and atexit handlers end.
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__")]:
        del names[name]
    loader = SourceFileLoader("__main__", str(path))
    names.update(__file__=str(path), __cached__=None, __loader__=loader)
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), names)
    except Exception as error:
        from_script = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(from_script), from_script)
        sys.exit(1)
