"""What the tests and the benchmarks both use: generated models, llama.cpp and measurements."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLE_TEXT = ROOT / "devtools" / "sample_text.txt"
