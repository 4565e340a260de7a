"""Runs the nqk command, and ends its errors with the seconds that it spent in kernels."""

import sys
from time import perf_counter

import nqk
from nqk._cli import main

spent = 0.0


def timed(function):
    def run(*arguments, **options):
        global spent
        start = perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent += perf_counter() - start

    return run


if __name__ == "__main__":
    for name in ("cast", "dequantize", "gptq", "quantize"):
        setattr(nqk, name, timed(getattr(nqk, name)))
    status = main()
    print(spent, file=sys.stderr)
    sys.exit(status)
