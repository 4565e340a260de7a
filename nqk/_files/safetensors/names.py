"""What a file's name says of its place in a model's folder."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PureWindowsPath

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PIPELINE_INDEX, SENTENCE_MODULES = "model_index.json", "modules.json"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
ADAPTER_STEM = "adapter_model"
LOADERS_STEMS = ("model", "diffusion_pytorch_model", ADAPTER_STEM)
"""Under these names transformers, diffusers and PEFT look for weights."""

NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<end>(\.\w+)?\.safetensors)")
_STEMS = "|".join(LOADERS_STEMS)
_SHARD = r"(?:-\d+-of-\d+)?"
_WRITTEN = re.compile(rf"({_STEMS}){_SHARD}\.safetensors(\.index\.json)?")
_VARIANT = re.compile(
    rf"(?:{_STEMS}){_SHARD}(?:\.((?!safetensors)[a-z]\w*){_SHARD}\.safetensors(?:\.index\.json)?"
    r"|\.safetensors\.index\.(\w+)\.json)"
)

_EXPORTS = r"onnx(.data\w*)?|gguf|tflite|mlmodel|h5|keras|msgpack|ot|pb|nemo"
_WEIGHTS = re.compile(
    rf"(?i).*\.(safetensors|bin|ckpt|pkl|pt|pth|{_EXPORTS})(\.index.*)?|.*openvino_model.*\.xml"
)
_WHOLE_MODEL = re.compile(
    rf"((diffusion_)?(pytorch|tf|flax|rust|openvino)_)?(model|consolidated){_SHARD}\..*"
    rf"|\w*model\w*\.({_EXPORTS})"
)
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|.*_states)(_\d+)?\.(pth?|bin)")
_FOLDER_OF_COPIES = re.compile(
    r"(.*/)?(onnx|openvino|coreml|metal|original|checkpoint-\d+|global_step\d+)/"
)

_COMPANIONS = (
    *(CONFIG, "*_config.json", "config_*.json", "chat_template.*", "normalizer.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "tokenizer.model.*", "*.spm", "*.tiktoken"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("licen[cs]e*", "notice*", "use_policy*", SENTENCE_MODULES, f"{ADAPTER_STEM}.*"),
)
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.*"),
    *("token*.model", "*piece*.model", "*.tiktoken"),
)
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def base_of(name: str) -> str:
    """The last part of a path within a folder."""
    return name.removesuffix("/").rpartition("/")[2]


def is_within_folder(name: str) -> bool:
    """By the name alone, since the hub's cache is made of links. It knows both separators."""
    spelled = PureWindowsPath(name)
    return not spelled.anchor and ".." not in spelled.parts


def is_index(name: str) -> bool:
    return bool(re.search(r"\.safetensors\.index(\.\w+)?\.json$", name))


def variant_of(name: str) -> str | None:
    """Such as fp16, for `model.fp16.safetensors`, its shards or its index."""
    return (match[1] or match[2]) if (match := _VARIANT.fullmatch(base_of(name))) else None


def is_written_name(name: str) -> bool:
    """Whether nqk gives this name to shards or to their index."""
    return bool(_WRITTEN.fullmatch(name))


def is_weights(name: str) -> bool:
    """Whether the file holds weights in any format, or is an index of such files."""
    return bool(_WEIGHTS.fullmatch(name))


def is_spare(name: str, neighbours: Collection[str], *, beside_model: bool) -> bool:
    """Whether a file of weights is a trainer's state, or repeats weights that are there anyway."""
    base, inner = base_of(name), name.removesuffix(base_of(name))
    if _TRAINING_STATE.fullmatch(base) or base.lower().endswith(".gguf"):
        return True
    if base.startswith(ADAPTER_STEM):
        return ".safetensors" not in base and f"{inner}{ADAPTER_STEM}.safetensors" in neighbours
    has_safetensors = any(other.endswith(".safetensors") for other in neighbours)
    is_served = beside_model or (has_safetensors and ".safetensors" not in base)
    return bool(_FOLDER_OF_COPIES.match(inner) or (is_served and is_whole_model(name)))


def is_whole_model(name: str) -> bool:
    """Whether some library gives this name to a whole model's weights, or to their shards."""
    return is_weights(name) and bool(_WHOLE_MODEL.fullmatch(base_of(name)))


def is_companion(name: str) -> bool:
    """Whether loaders are known to read the file, or it is a licence."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in _COMPANIONS) and "/" not in name


def is_vocabulary(name: str) -> bool:
    """Whether a tokenizer can be built from the file."""
    return any(fnmatchcase(name, pattern) for pattern in _VOCABULARIES)


def is_litter(name: str) -> bool:
    """On a foreign disk, macOS keeps each file's attributes in a twin whose name starts "._"."""
    return base_of(name) in _DESKTOP_LITTER or base_of(name).startswith("._")


def is_pickled_model(name: str) -> bool:
    """A trainer leaves pickles of its own beside the folders that hold its checkpoints."""
    is_trainers = _TRAINING_STATE.fullmatch(name) or name == "training_args.bin"
    return name.endswith(PICKLE_SUFFIXES) and not is_trainers
