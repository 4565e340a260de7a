"""The perplexity of the sample text in transformers and in llama.cpp."""

import re
from pathlib import Path

import torch
import transformers

from devtools import SAMPLE_TEXT
from devtools.llama_cpp import run

CONTEXT = 256


def in_transformers(model: str, chunks: int) -> float:
    """Over the second half of each chunk, as llama-perplexity scores."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(SAMPLE_TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
    batch = torch.tensor(tokens[: chunks * CONTEXT]).reshape(chunks, CONTEXT)
    if tokens[0] == tokenizer.bos_token_id:
        batch[:, 0] = tokens[0]
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = network(input_ids=batch).logits[:, CONTEXT // 2 : -1]
    truth = batch[:, CONTEXT // 2 + 1 :]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), truth).exp().item()


def in_llama_cpp(file: Path, chunks: int) -> float:
    options = "-f", SAMPLE_TEXT, "-c", CONTEXT, "--chunks", chunks, "--no-escape", "--no-warmup"
    output = run("llama-perplexity", "-m", file, *options, last_words="Final estimate")
    return float(re.search(rf"\[{chunks}\]([\d.]+)", output)[1])
