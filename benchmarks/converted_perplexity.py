"""A model's perplexity in transformers, and in llama.cpp once nqk has written it as F32 GGUF."""

import argparse
import tempfile
from pathlib import Path

import nqk
from devtools.perplexity import CONTEXT, in_llama_cpp, in_transformers

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        nqk.quantize_file(arguments.model, converted := Path(scratch, "model.gguf"), "F32")
        theirs = in_llama_cpp(converted, arguments.chunks)
    ours = in_transformers(arguments.model, arguments.chunks)
    print(f"transformers {ours:.4f}, llama.cpp {theirs:.4f}: {theirs / ours - 1:+.3%}")
