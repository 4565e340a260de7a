"""A model's perplexity in transformers, and in llama.cpp once nqk has written it as F32 GGUF."""

import argparse
import re
import tempfile
from pathlib import Path

import torch
import transformers

import nqk
from tests.support.llama_cpp import run

TEXT = Path(__file__).with_name("sample_text.txt")
CONTEXT = 256


def in_transformers(model: str, chunks: int) -> float:
    """Over the second half of each chunk, as llama-perplexity scores."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
    batch = torch.tensor(tokens[: chunks * CONTEXT]).reshape(chunks, CONTEXT)
    if tokens[0] == tokenizer.bos_token_id:
        batch[:, 0] = tokens[0]
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = network(input_ids=batch).logits[:, CONTEXT // 2 : -1]
    truth = batch[:, CONTEXT // 2 + 1 :]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), truth).exp().item()


def in_llama_cpp(file: Path, chunks: int) -> float:
    options = "-f", TEXT, "-c", CONTEXT, "--chunks", chunks, "--no-escape", "--no-warmup"
    output = run("llama-perplexity", "-m", file, *options, last_words="Final estimate")
    return float(re.search(rf"\[{chunks}\]([\d.]+)", output)[1])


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
