"""A release's README.md: metadata for the hub, a table of the files, and how they were made."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import nqk
from nqk._containers.gguf.metadata import Metadata, decoded, first_string
from nqk._containers.gguf.release.commands import commands, first_file, metadata_of
from nqk._errors import keyword, printable
from nqk._model.plan import Plan
from nqk._model.publisher import Recipe

CARD = "README.md"
MADE_WITH = "These files were made with nqk"

_HUB = "https://huggingface.co/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MOST_BASES = 32


def model_card(name: str, base: str, plans: Mapping[str, Plan], recipe: Recipe) -> str:
    """`name` is the model's name on the hub, with its owner, or else that of its folder or file.

    `base` names, in the same way, the model that an adapter was merged into. It may be empty.
    """
    import yaml

    facts = dict(_facts(name, base, metadata_of(next(iter(plans.values())))))
    front = yaml.safe_dump(facts, sort_keys=False, allow_unicode=True, width=math.inf)
    model = f"[{_text(name)}]({_HUB}{name})" if _HUB_NAME.fullmatch(name) else _text(name)
    parts = [
        f"---\n{front}---",
        f"# {_text(name.rpartition('/')[2])} in GGUF",
        f"Quantized copies of {model}.",
        "\n".join(_table(plans)),
    ]
    if any(plan.divergences[0] is not None for plan in plans.values()):
        parts.append(
            "The KL divergence is from the original, on held-out text that the model wrote itself."
            " Less is better."
        )
    parts += _on_adapters(plans)
    for program, lines in commands(plans, is_release=True).items():
        parts += f"## Run it in {program}", _code("sh", *lines)
        if program.startswith("Ollama") and len(plans) > 1:
            parts.append("For another of the files, change the `FROM` line of the `Modelfile`.")
    parts += "## How it was made", f"{MADE_WITH} {nqk.__version__}:"
    return "\n\n".join([*parts, _code(recipe.language, recipe.text)]) + "\n"


def _facts(name: str, base: str, metadata: Metadata) -> Iterator[tuple[str, Any]]:
    """The hub's metadata. Each value is one line, so none can end the block."""

    def text(key: str) -> str:
        return printable(first_string(metadata, f"general.{key}") or "")

    if is_on_hub := _HUB_NAME.fullmatch(name):
        yield from {"base_model": name, "base_model_relation": "quantized"}.items()
    else:
        # A trainer may have recorded a path here, which is nobody else's business.
        links = (text(f"base_model.{number}.repo_url") for number in range(_MOST_BASES))
        names = (link.removeprefix(_HUB) for link in links if link.startswith(_HUB))
        if bases := [base] if _HUB_NAME.fullmatch(base) else [*filter(_HUB_NAME.fullmatch, names)]:
            yield "base_model", bases if bases[1:] else bases[0]
            yield "base_model_relation", "merge" if bases[1:] else "finetune"
    if licence := text("license"):
        yield "license", licence.split(",") if "," in licence else licence
    if text("license.name"):
        yield "license_name", text("license.name")
    if (link := text("license.link")).startswith(("https://", "http://")):
        yield "license_link", link
    elif is_on_hub and re.fullmatch(r"\w[\w.-]*", link):
        yield "license_link", f"{_HUB}{name}/blob/main/{link}"
    if isinstance(languages := decoded(metadata, "general.languages"), list):
        yield "language", [printable(str(language)) for language in languages]
    yield "tags", ["gguf", "nqk"]


def _table(plans: Mapping[str, Plan]) -> Iterator[str]:
    columns = 3 + any(plan.divergences[0] is not None for plan in plans.values())
    rows = [["File", "Size", "Bits per weight", "KL divergence"], ["---", *["---:"] * 3]]
    beside = next(iter(plans.values())).beside.items()
    for name, plan in (*sorted(plans.items(), key=lambda pair: pair[1].blueprint.nbytes), *beside):
        nbytes, shards, kl = plan.blueprint.nbytes, plan.blueprint.shards, plan.divergences[0]
        weights = sum(step.tensor.size for step in plan.steps) or 1
        rows.append(
            [
                f"`{first_file(name, plan)}`" + f" and {len(shards) - 1} more" * (len(shards) > 1),
                f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB",
                f"{8 * plan.blueprint.tensor_bytes / weights:.2f}",
                "" if kl is None else f"{kl:.3g}",
            ]
        )
    return (f"| {' | '.join(row[:columns])} |" for row in rows)


def _on_adapters(plans: Mapping[str, Plan]) -> Iterator[str]:
    """llama.cpp checks only an adapter's architecture and shapes, so a file cannot refuse one."""
    rescaled = [f"`{first_file(name, plan)}`" for name, plan in plans.items() if plan.is_rescaled]
    if rescaled:
        files = "these files" if len(rescaled) == len(plans) else ", ".join(rescaled)
        yield (
            f"**LoRA adapters of the original do not fit {files}**, whose channels were rescaled"
            " for less error. llama.cpp's `--lora` and Ollama's `ADAPTER` would load one with no"
            " warning. Merge the adapter into the original and quantize that, or make the files"
            f" again with `{keyword('smoothing', False).strip('`')}`."
        )


def _text(text: str) -> str:
    """As Markdown shows it unchanged: with no link, picture, HTML or formula."""
    return re.sub(r"[!-,:-@\[-`{-~]|(?<=www)\.", r"\\\g<0>", printable(text))


def _code(language: str, *lines: str) -> str:
    """The fence is longer than any run of backticks inside it."""
    text = "\n".join(map(printable, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
