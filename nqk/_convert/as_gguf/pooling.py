"""How a sentence model turns its tokens' vectors into one."""

from nqk._convert.as_gguf.side_files import SideFiles
from nqk._files.errors import CheckpointError
from nqk._files.safetensors.names import CONFIG, SENTENCE_MODULES, is_within_folder

_TYPES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_HELD = ("Transformer", "Pooling", "Normalize")  # llama.cpp's programs normalize by default.
_OLD_PREFIX = "pooling_mode_"


def pooling_type(files: SideFiles) -> int | None:
    """llama.cpp's number for it, or None if the model is not a sentence model."""
    found = None
    for module in files.json(SENTENCE_MODULES, list):
        kind = str(module.get("type") if isinstance(module, dict) else module).rpartition(".")[2]
        if kind not in _HELD:
            place = files.folder.describe(SENTENCE_MODULES)
            raise CheckpointError(f"{place} has a {kind} module, which GGUF cannot hold")
        if kind == "Pooling":
            name = f"{module.get('path')}/{CONFIG}"
            config = files.json(name) if is_within_folder(name) else {}
            old = [
                k.removeprefix(_OLD_PREFIX) for k, on in config.items() if _OLD_PREFIX in k and on
            ]
            modes = config.get("pooling_mode") or old
            modes = modes if isinstance(modes, list) else [modes]
            if len(modes) != 1 or not (found := _TYPES.get(str(modes[0]))):
                what = f"pools by {' and '.join(map(str, modes))}" if modes else "names no pooling"
                raise CheckpointError(
                    f"{files.folder.describe(name)} {what}, and GGUF holds one of mean, cls and"
                    " lasttoken"
                )
    return found
