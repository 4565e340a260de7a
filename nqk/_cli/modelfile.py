"""`nqk modelfile`: prints Ollama's Modelfile for a GGUF file."""

import argparse
import sys
from pathlib import Path
from typing import Any

from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.release.modelfile import modelfile
from nqk._errors import CheckpointError


def add_parser(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser(
        "modelfile",
        allow_abbrev=False,
        help="print Ollama's Modelfile for a GGUF file",
        description="Print a Modelfile with the model's chat template and stop tokens. Save it in"
        " the GGUF file's folder.",
        epilog="For example: nqk modelfile out.gguf > Modelfile && ollama create mine",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="a GGUF file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    model = GgufModel(path := arguments.file)
    if model.files[1:]:
        raise CheckpointError(
            f"{path} is a shard, and Ollama takes only whole files; join them with"
            " `nqk quantize FIRST whole.gguf --format COPY`"
        )
    text, notes = modelfile(model.metadata, [path.name])
    for note in notes:
        print(f"nqk: {note}", file=sys.stderr)
    sys.stdout.buffer.write(text.encode())  # Ollama reads UTF-8, whatever the locale.
