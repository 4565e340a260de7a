"""The README's example runs, and prints what its comments say."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_example_prints_what_it_says(capsys):
    [example] = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    promised = re.findall(r"^print\(.*\)  # (.*)$", example, re.MULTILINE)
    exec(compile(example, "README.md", "exec"), {})
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_make_targets_exist():
    named = set(re.findall(r"(?:^|`)make ([a-z-]+)", README, re.MULTILINE))
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"demo", "test"} <= named <= targets
