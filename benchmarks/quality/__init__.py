"""nqk's files beside llama-quantize's, judged by llama-perplexity."""
