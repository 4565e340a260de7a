"""Says in a checkpoint's config.json how it is to be loaded, and which loaders will refuse it."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence

from nqk._containers.safetensors import model_types as known
from nqk._containers.safetensors.model import Config
from nqk._errors import CheckpointError, config_error, keyword, some_of
from nqk._formats import COMPRESSED_MINIFLOATS, ROW
from nqk._model.plan import Step
from nqk._model.tensors import StoredTensor
from nqk._storage import CASTS, FLOAT8, Storage

_DTYPE_KEYS = ("dtype", "torch_dtype")
_HELD_EXACTLY = {"bfloat16": ("bfloat16",), "float16": ("float16",), "float32": CASTS}
_CAST_ADVICE = "a cast to a format such as bfloat16 works on any checkpoint"
_SERVERS_BLOCKS = (ROW, 32, 64, 128)
_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"),
    *("d_model", "n_embd", "n_layer", "n_head", "num_local_experts", "num_experts_per_tok"),
)
_OPTIONAL_SIZES = ("intermediate_size", "num_key_value_heads", "head_dim")
_EXPERTS_SIZES = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
_OPTIONAL_KINDS = {
    **dict.fromkeys(_DTYPE_KEYS, (str, "a name")),
    **dict.fromkeys(("text_config", "rope_parameters", "rope_scaling"), (dict, "an object")),
    **dict.fromkeys(("architectures", "layer_types"), (list, "a list")),
    "tie_word_embeddings": (bool, "true or false"),
}
_RESTORED_NOTE = (
    "Some quantized matrices are not plain linear layers, so config.json has transformers restore"
    " all weights as it loads them. Other loaders, and releases of transformers without that"
    " `dequantize` setting, cannot read this checkpoint."
)


def check_unquantized(config: Config, place: str) -> None:
    if config.get("quantization_config") or config.get("compression_config"):
        raise CheckpointError(f"{place} says that the model is quantized already; use the original")


def check_loadable(config: Config | None, place: str) -> None:
    """Refuses a model that transformers could not load once it is quantized."""
    if config is None:
        raise CheckpointError(
            f"{place} is missing, and no loader reads a quantized checkpoint without it;"
            f" {_CAST_ADVICE}"
        )
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise CheckpointError(f"{place} names no model_type; {_CAST_ADVICE}")
    if model_type not in known.MODEL_TYPES:
        raise CheckpointError(
            f"nqk does not know which layers transformers can load quantized in a {model_type!r}"
            f" model; {_CAST_ADVICE}"
        )
    _check_values(config, place, model_type)
    _check_values(config.get("text_config") or {}, f"{place}'s text_config", model_type)


def _check_values(config: Config, place: str, model_type: str) -> None:
    needed = (*_SIZES, *(_EXPERTS_SIZES if model_type in known.MIXTURES else ()))
    for key, value in config.items():
        if value is None and key not in needed:
            continue
        kind, wanted = _OPTIONAL_KINDS.get(key, (object, ""))
        is_right = isinstance(value, kind)
        if key in (*_SIZES, *_OPTIONAL_SIZES, *_EXPERTS_SIZES):
            is_right, wanted = type(value) is int and value >= 0, "a whole number"
        if not is_right:
            raise config_error(f"{place}: {key} must be {wanted}, not {reprlib.repr(value)}")


def check_experts(config: Config, storage: Storage) -> None:
    """Refuses a format in which transformers would not restore the model's experts."""
    if storage.is_integer:
        loads, advice = storage.symmetric, f"leave out {keyword('symmetric', False)}"
    elif storage.is_microscaled:
        loads = storage.format.bits < 8 and not storage.has_global_scale and _is_bfloat16(config)
        advice = "choose int4, int8 or float8, or for a bfloat16 model mxfp4 or mxfp6"
    else:
        loads, advice = storage.block == ROW, f"pass {keyword('block')} row"
    if (model_type := config["model_type"]) in known.MIXTURES and not loads:
        raise CheckpointError(
            f"transformers cannot load a {model_type} model's experts as {storage}; {advice}"
        )


def _is_bfloat16(config: Config) -> bool:
    named = (c.get(key) for c in (config, config.get("text_config") or {}) for key in _DTYPE_KEYS)
    return next(filter(None, named), None) == "bfloat16"


def scale_dtype(config: Config, tensor: StoredTensor) -> str:
    """The type that the model is loaded in, since the loader rounds the scales to it."""
    named = [*map(config.get, _DTYPE_KEYS), tensor.type.label]
    return next((str(name) for name in named if name in CASTS[:2]), "float32")


def after_cast(
    config: Config, storage: Storage, kept: Sequence[StoredTensor]
) -> tuple[Config, list[str]]:
    """The new config, and notes on it. transformers loads floats in the type that it names."""
    changed = _with_dtype(config, dtype := storage.format.name)
    rounded = [tensor.name for tensor in kept if tensor.type.label not in _HELD_EXACTLY[dtype]]
    if not rounded or changed == config:
        return changed, []
    return config, [
        f"config.json keeps its dtype, since loading the model as {dtype} would round"
        f" what {keyword('exclude')} kept: {some_of(rounded)}."
    ]


def _with_dtype(config: Config, dtype: str) -> Config:
    """A model of several parts has a config, with a type, for each."""
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict):
            changed[key] = _with_dtype(value, dtype)
    return changed


def after_quantizing(
    config: Config, storage: Storage, steps: Sequence[Step], is_wrapped: bool
) -> tuple[Config, list[str]]:
    """The config with its compressed-tensors section, and notes on it.

    A model `is_wrapped` by sentence-transformers or by PEFT, which need its weights unpacked.
    """
    model_type = config["model_type"]
    layout = "pack-quantized" if storage.is_integer else "naive-quantized"
    weights = {
        "type": "int" if storage.is_integer else "float",
        "num_bits": storage.format.bits,
        "symmetric": not storage.has_zero_points,
        "strategy": "channel" if storage.block == ROW else "group",
        "group_size": None if storage.block == ROW else storage.block,
        "dynamic": False,
    }
    if storage.is_microscaled:
        layout = COMPRESSED_MINIFLOATS[storage.format.name, str(storage.scale_dtype)]
        scales = f"torch.{storage.scale_dtype}" if storage.has_global_scale else "torch.uint8"
        strategy = "tensor_group" if storage.has_global_scale else "group"
        weights |= {"strategy": strategy, "scale_dtype": scales}
    quantized = _modules(step for step in steps if step.storage)
    kept = _modules(step for step in steps if not step.storage and len(step.tensor.shape) == 2)
    # By name and not by class: a loader may add Linear layers, such as a new head, of its own.
    ignore = [*_patterns(kept, quantized, model_type), *_parts_in_floats(steps)]
    if not any(module.endswith("lm_head") for module in quantized):
        ignore.append("lm_head")  # A tied head is in the model, but not in the file.
    # The servers multiply float8 experts, and MXFP8, only by activations that they round alike.
    is_mxfp8 = storage.is_microscaled and storage.format.name == FLOAT8
    rounded = {"input_activations": weights | {"dynamic": True}} if is_mxfp8 else {}
    experts = {m for m in quantized if ".experts." in m and storage.format.name == FLOAT8}
    by_token = {"input_activations": weights | {"dynamic": True, "strategy": "token"}}
    groups = [
        {"targets": _patterns(modules, kept, model_type), "format": layout, "weights": weights}
        | more
        for modules, more in ((quantized - experts, rounded), (experts, by_token))
        if modules
    ]
    section: Config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
    }
    own_head = "lm_head" if config.get("tie_word_embeddings") is False else None
    is_linear = model_type not in known.NOT_LINEAR and all(
        known.is_block_layer(f"{module}.weight") or module == own_head for module in quantized
    )
    # Left to the first call, MX and NVFP4 weights come back as bfloat16 in any model.
    is_other_type = storage.is_microscaled and not _is_bfloat16(config)
    is_run_in_parts = model_type in known.RUN_IN_PARTS or is_wrapped
    if not is_linear or is_run_in_parts or is_other_type or is_mxfp8:
        section["dequantize"] = True  # transformers then rounds no activations, either.
    notes = _server_notes(storage, quantized, kept) if is_linear else [_RESTORED_NOTE]
    return config | {"quantization_config": section}, list(notes)


def _modules(steps: Iterable[Step]) -> set[str]:
    names = (step.tensor.name for step in steps)
    return {name.removesuffix(".weight") for name in names if name.endswith(".weight")}


def _parts_in_floats(steps: Sequence[Step]) -> list[str]:
    """Patterns for whole parts, in which the servers have their own names for layers.

    SGLang rejects a config that neither targets nor ignores one of its layers.
    """

    def parts(steps: Iterable[Step]) -> Iterator[str]:
        for tensor in (step.tensor for step in steps):
            if match := known.BESIDE_THE_LANGUAGE_MODEL.search(tensor.name):
                yield match[2]
            elif known.EXPERTS.search(tensor.name):
                yield "experts"

    kept = set(parts(steps)) - set(parts(step for step in steps if step.storage))
    return [rf"re:(.*\.)?{part}(\..*)?$" for part in sorted(kept)]


def _fused_groups(modules: Iterable[str]) -> dict[str, set[str]]:
    """Each layer that vLLM and SGLang would join some of the modules into, with all its members."""
    groups = {}
    for parent, _, leaf in (module.rpartition(".") for module in modules):
        for joint, members in known.FUSED_BY_SERVERS.items():
            if leaf in members and ".experts." not in parent:
                groups[f"{parent}.{joint}"] = {f"{parent}.{member}" for member in members}
    return groups


def joined_with(weight: str) -> list[str]:
    """The other weights that vLLM and SGLang would join this one with."""
    groups = _fused_groups([weight.removesuffix(".weight")]).values()
    return sorted({f"{module}.weight" for group in groups for module in group} - {weight})


def _servers_names(modules: set[str], others: set[str] | None) -> Iterator[tuple[str, str]]:
    """A module, and another name by which vLLM or SGLang asks for it.

    With the model's `others`, a joined layer may lack a member, as some of Gemma 4's lack v_proj.
    """
    for joint, members in _fused_groups(modules).items():
        if members <= modules or (others is not None and members.isdisjoint(others)):
            yield min(members & modules), joint
    for module in modules:
        parent, _, leaf = module.rpartition(".")
        if ".experts." in parent and leaf in known.EXPERTS_IN_SERVERS:
            yield module, f"{parent}.{known.EXPERTS_IN_SERVERS[leaf]}"


def _patterns(modules: set[str], others: set[str], model_type: str) -> list[str]:
    """A pattern for each layer of a block, matching with or without the prefix that a head adds.

    A server's name shares its layer's pattern, since transformers warns of one with no match.
    """
    is_nested = model_type in known.MULTIMODAL
    prefix = r"((language_)?model\.)*" if is_nested else r"(\w+\.)?"

    def split(name: str) -> tuple[tuple[str, str], str]:
        first, _, rest = name.partition(".")
        bare = rest if rest and first in (*known.BASE_PREFIXES, model_type) else name
        bare = re.sub(f"^{prefix}", "", name) if is_nested else bare
        bare = re.sub(r"(?<=\.experts\.)\d+", "#", bare)  # A layer's experts are all alike.
        before, *numbered = re.split(r"(?<=\.)(\d+)(?=\.)", bare, maxsplit=1)
        number, after = numbered or ("", "")
        return (before, after), number

    layers: dict[tuple[str, str], dict[tuple[str, str], list[str]]] = {}
    aliases = _servers_names(modules, others if is_nested else None)
    for module, name in (*zip(modules, modules, strict=True), *aliases):
        spelling, number = split(name)
        layers.setdefault(split(module)[0], {}).setdefault(spelling, []).append(number)
    spellings = (layers[layer].items() for layer in sorted(layers))
    return ["re:" + "|".join(prefix + _regex(one) for one in some) for some in spellings]


def _regex(numbered: tuple[tuple[str, str], list[str]]) -> str:
    (before, after), numbers = numbered
    any_number = (
        f"({'|'.join(sorted(set(numbers), key=lambda n: (len(n), n)))})" if all(numbers) else ""
    )
    return f"{re.escape(before)}{any_number}{re.escape(after)}$".replace(r"\#", r"\d+")


def _server_notes(storage: Storage, quantized: set[str], kept: set[str]) -> Iterator[str]:
    """The choices that vLLM and SGLang reject, by a reading of their sources."""
    start = "transformers loads this checkpoint, but vLLM and SGLang"
    if storage.format.name == "int8" and storage.has_zero_points:
        yield (
            f"{start} reject int8 with zero points in their usual kernels; pass"
            f" {keyword('symmetric', True)}."
        )
    if storage.is_integer and storage.block not in _SERVERS_BLOCKS:
        yield (
            f"{start} take only a {keyword('block')} of 32, 64, 128 or row in their usual kernels."
        )
    if not (storage.is_integer or storage.is_microscaled) and storage.block != ROW:
        yield f"{start} reject float8 in groups; pass {keyword('block', 'row')}."
    if storage.format.bits == 6:
        yield "transformers and vLLM load this checkpoint, but SGLang has no MXFP6."
    if split := sorted(joint for joint, own in _fused_groups(quantized).items() if own & kept):
        yield f"{start} reject a joined layer that is only partly quantized: {some_of(split)}."
