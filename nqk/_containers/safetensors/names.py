"""What a file's name says of its place in a model's folder."""

import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PIPELINE_INDEX, SENTENCE_MODULES = "model_index.json", "modules.json"
CARD = "README.md"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
ADAPTER_STEM = "adapter_model"
ADAPTER_FILES = f"{ADAPTER_STEM}.safetensors", f"{ADAPTER_STEM}.bin"
LOADERS_STEMS = ("model", "diffusion_pytorch_model", ADAPTER_STEM)
"""Under these names transformers, diffusers and PEFT look for weights."""

NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<end>(\.\w+)?\.safetensors|\.bin)")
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
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|training_args|.*_states)(_\d+)?\.(pth?|bin)"
)
_FOLDER_OF_COPIES = re.compile(
    r"(.*/)?(onnx|openvino|coreml|metal|original|checkpoint-\d+|global_step\d+)/"
)

_CONFIGS = (
    "adapter|generation|tokenizer|audio_tokenizer|(video_)?preprocessor|processor|scheduler"
    r"|sentence_[\w-]+|router|cnn|lstm|wordembedding|(phrase|whitespace)tokenizer|open_clip"
)
_FOR_LOADERS = re.compile(
    rf"""(({_CONFIGS})_)?config\.json | config_(sentence_transformers|setfit)\.json
    | (modules|model_index|modular_model_index|idf|alphabet)\.json | chat_template\.(json|jinja)
    # Tokenizers
    | (tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|normalizer|emoji|byte_maps)\.json
    | ((entity|target)_)?vocab(-src|-tgt)?\.(json|txt|bpe) | word_(shape|pronunciation)\.json
    | (merges|dict)\.txt | bpe\.codes | prophetnet\.tokenizer | tokenizer\.model\.v\w+
    | [\w.-]*(token|piece|spm|bpe|vocab)[\w.-]*\.model | [\w.-]+\.(spm|tiktoken)
    # The weights of modules, adapters and heads
    | ({_STEMS}|(diffusion_)?pytorch_model|pytorch_lora_weights|learned_embeds|adapter\.[\w-]+)
      (\.(fp16|bf16))?{_SHARD}\.(safetensors|bin)(\.index\.json)?
    | (colbert|sparse)_linear\.pt | model_head\.pkl | (mm_projector|non_lora_trainables)\.bin
    | value_head\.(safetensors|bin) | spk_dict\.pt""",
    re.VERBOSE,
)
_IN_LOADERS_FOLDERS = re.compile(
    r"additional_chat_templates/[^/.][^/]*\.jinja|custom_generate/requirements\.txt"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))"
)
LOADERS_FOLDERS = ("additional_chat_templates/", "custom_generate/", "language_model/")
"""transformers looks for these by name."""
_LICENCE = re.compile(
    r"(?i)(?!.*(key|token|secret|server))"
    r"((\w+[-_ ]){0,4}licen[cs]es?([-_ .][\w-]+(\.\d+)?)?"
    r"|(third.party.)?notices?|copying|use_policy)"
    r"(\.(md|txt|rst|pdf))?"
)
_TEXT_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf", ".mit", ".apache", ".model", ".code", ".0")
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.*"),
    *("token*.model", "*piece*.model", "*.tiktoken"),
)
USUAL_CODE = re.compile(r"(configuration|modeling|tokenization|(image_|video_)?processing)_\w+\.py")
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def base_of(name: str) -> str:
    """The last part of a path within a folder."""
    return name.removesuffix("/").rpartition("/")[2]


def is_index(name: str) -> bool:
    return bool(re.search(r"\.(safetensors|bin)\.index(\.\w+)?\.json$", name))


def variant_of(name: str) -> str | None:
    """The variant in a name: fp16 for `model.fp16.safetensors`, its shards or its index."""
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


def is_for_loaders(name: str) -> bool:
    """Whether loaders are known to read a file of this name, in a folder that they open."""
    is_usual = _FOR_LOADERS.fullmatch(posixpath.basename(name))
    return bool(is_usual or _IN_LOADERS_FOLDERS.fullmatch(name))


def is_for_card(name: str) -> bool:
    """Whether it is the model's card, or a licence."""
    is_text = posixpath.splitext(name)[1].lower() in _TEXT_SUFFIXES
    return name.lower() == CARD.lower() or bool(
        is_text and _LICENCE.fullmatch(posixpath.basename(name))
    )


def is_companion(name: str) -> bool:
    """Whether it is one of the settings, tokenizer files or licences at a checkpoint's top."""
    is_small = not is_weights(name) or name.startswith(ADAPTER_STEM)
    is_known = is_for_loaders(name) or is_for_card(name) or USUAL_CODE.fullmatch(name)
    return bool(is_known) and is_small and "/" not in name


def may_be_part(name: str) -> bool:
    """Whether it is a folder that is neither hidden nor a trainer's or an exporter's."""
    is_copy = _FOLDER_OF_COPIES.match(name) or "checkpoint" in name
    return name.endswith("/") and not (name.startswith(".") or is_copy)


def is_vocabulary(name: str) -> bool:
    """Whether a tokenizer can be built from the file."""
    return any(fnmatchcase(name, pattern) for pattern in _VOCABULARIES)


def is_litter(name: str) -> bool:
    """On a foreign disk, macOS keeps each file's attributes in a twin whose name starts "._"."""
    return base_of(name) in _DESKTOP_LITTER or base_of(name).startswith("._")


def is_pickled_model(name: str) -> bool:
    """A trainer leaves pickles of its own beside the folders that hold its checkpoints."""
    return name.endswith(PICKLE_SUFFIXES) and not _TRAINING_STATE.fullmatch(name)
