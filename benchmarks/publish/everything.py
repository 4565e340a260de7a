"""All the results that the manual shows, by name. Run this to rewrite every section from them."""

from benchmarks import (
    adapter_cost,
    checkpoint_memory,
    checkpoint_to_gguf,
    codebooks,
    converted_perplexity,
    format_errors,
    gptq_real_layer,
    release,
    start_up,
    through_converter,
)
from benchmarks.onnx_goals import results as onnx
from benchmarks.publish import kernels, whole_files
from benchmarks.quality import agreement
from benchmarks.quality import results as calibration
from benchmarks.sweep import results as sweep

_MODULES = (
    *(adapter_cost, agreement, checkpoint_memory, checkpoint_to_gguf, codebooks),
    *(converted_perplexity, format_errors, gptq_real_layer, kernels, onnx, release, start_up),
    *(sweep, through_converter, whole_files),
)
RESULTS = {
    results.name: results
    for results in (*(module.RESULTS for module in _MODULES), *calibration.TABLES.values())
}

if __name__ == "__main__":
    for results in RESULTS.values():
        results.refresh()
