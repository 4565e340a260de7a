"""llama-quantize's presets, as of llama.cpp f5e6915c2: a type, and where to depart from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nqk._containers.gguf.roles import Architecture, Role
from nqk._containers.gguf.tensor_types import FLOAT_ALIASES
from nqk._errors import OptionError, unknown_name
from nqk._formats import NEED_IMPORTANCE, full_name


@dataclass(frozen=True)
class Position:
    """A tensor is number `index` of the `count` that have its role."""

    index: int
    count: int
    earlier: int
    """How many came before it. Among experts, `index` is the layer's number instead."""
    model: Architecture
    has_imatrix: bool


Condition = Callable[[Position], bool]
Rule = tuple[str, *tuple[Condition, ...]]
"""A type, and all that must hold for a tensor to get it. The first rule that holds wins."""


@dataclass(frozen=True)
class Preset:
    name: str
    file_type: int | None
    """llama.cpp's number for it. Like `base`, None if every tensor is copied."""
    base: str | None
    rules: Mapping[Role, Sequence[Rule]] = field(default_factory=dict)
    spares_attention: bool = True
    """Whether values and keys get more bits in a Mixtral, and values in a 70B, before any rule."""

    def type_at(self, role: Role, position: Position) -> str:
        spares, model = self.spares_attention, position.model
        if spares and role in (Role.VALUE, Role.KEY) and model.experts == 8:
            return "q8_0"
        rules = self.rules.get(role, ())
        holding = (name for name, *tests in rules if all(test(position) for test in tests))
        name = next(holding, str(self.base))
        is_coarse = name in ("q3_k", "q4_k")
        return "q5_k" if spares and role is Role.VALUE and model.is_70b and is_coarse else name


def _first(tensors: int) -> Condition:
    return lambda position: position.index < tensors


def _first_sixteenth(position: Position) -> bool:
    return position.index < position.count // 16


def _first_eighth(position: Position) -> bool:
    return position.index < position.count // 8


def _favoured(position: Position) -> bool:
    """The first and last eighth, and every third in between."""
    is_late = position.index >= 7 * position.count // 8
    return _first_eighth(position) or is_late or (position.index - position.count // 8) % 3 == 2


def _early(position: Position) -> bool:
    return position.earlier < position.count // 8


def _middle(position: Position) -> bool:
    return position.count // 8 <= position.index < 7 * position.count // 8


def _four_experts_or_more(position: Position) -> bool:
    return position.model.experts >= 4


def _shared_by_four(position: Position) -> bool:
    return 0 < 4 * position.model.kv_heads <= position.model.heads


def _eight_experts(position: Position) -> bool:
    return position.model.experts == 8


def _falcon(position: Position) -> bool:
    return position.model.name == "falcon"


def _imatrix(position: Position) -> bool:
    return position.has_imatrix


def _not(condition: Condition) -> Condition:
    return lambda position: not condition(position)


def _preset(name: str, file_type: int, base: str, **rules: Sequence[Rule]) -> Preset:
    return Preset(name, file_type, base, {Role[role.upper()]: rules[role] for role in rules})


def _of_few_bits(name: str, file_type: int, base: str, wider: str, output: str) -> Preset:
    """IQ1 and IQ2, which give the tensors that matter most the type `wider`."""
    preset = _preset(
        name,
        file_type,
        base,
        head=[("q5_k",)],
        embedding=[(wider,)],
        value=[("q4_k", _shared_by_four), ("q4_k", _four_experts_or_more), (wider,)],
        key=[("q4_k", _eight_experts)],
        attention_output=[("q5_k", _eight_experts), (output,)],
        down=[(wider, _early)],
    )
    return replace(preset, spares_attention=False)


_MIXTRAL_OUTPUT: Rule = ("q5_k", _eight_experts, _not(_falcon))
_NONLINEAR: dict[str, Sequence[Rule]] = {
    "value": [("q5_k", _shared_by_four)],
    "attention_output": [_MIXTRAL_OUTPUT],
    "down": [("q5_k", _first_eighth, _not(_imatrix))],
}
_ROWS = [
    _preset("Q4_0", 2, "q4_0", down=[("q4_1", _first_eighth, _imatrix)]),
    _preset("Q4_1", 3, "q4_1"),
    _preset("Q5_0", 8, "q5_0", down=[("q5_1", _first_eighth, _imatrix)]),
    _preset("Q5_1", 9, "q5_1"),
    _preset("Q8_0", 7, "q8_0"),
    _preset(
        "Q2_K",
        10,
        "q2_k",
        value=[("q4_k", _shared_by_four), ("q3_k",)],
        attention_output=[_MIXTRAL_OUTPUT, ("q3_k", _not(_falcon))],
        down=[("q3_k",)],
    ),
    _preset(
        "Q2_K_S", 21, "q2_k", value=[("q4_k", _shared_by_four)], down=[("q4_k", _first_eighth)]
    ),
    _preset("Q3_K_S", 11, "q3_k", attention_output=[_MIXTRAL_OUTPUT]),
    _preset(
        "Q3_K_M",
        12,
        "q3_k",
        value=[("q5_k", _first(2)), ("q4_k",)],
        attention_output=[_MIXTRAL_OUTPUT, ("q4_k", _not(_falcon))],
        down=[("q5_k", _first_sixteenth), ("q4_k", _not(_falcon)), ("q4_k", _favoured)],
    ),
    _preset(
        "Q3_K_L",
        13,
        "q3_k",
        value=[("q5_k",)],
        attention_output=[("q4_k", _falcon), ("q5_k", _not(_eight_experts))],
        down=[("q4_k", _falcon), ("q5_k",)],
    ),
    _preset(
        "Q4_K_S",
        14,
        "q4_k",
        value=[("q5_k", _first(4))],
        attention_output=[_MIXTRAL_OUTPUT],
        down=[("q5_k", _first_eighth, _not(_falcon))],
    ),
    _preset(
        "Q4_K_M",
        15,
        "q4_k",
        value=[("q6_k", _favoured)],
        attention_output=[_MIXTRAL_OUTPUT],
        down=[("q6_k", _first_sixteenth), ("q5_k", _falcon, _favoured), ("q6_k", _favoured)],
    ),
    _preset("Q5_K_S", 16, "q5_k"),
    _preset("Q5_K_M", 17, "q5_k", value=[("q6_k", _favoured)], down=[("q6_k", _favoured)]),
    _preset("Q6_K", 18, "q6_k"),
    _of_few_bits("IQ1_S", 24, "iq1_s", wider="q2_k", output="iq2_xxs"),
    _of_few_bits("IQ1_M", 31, "iq1_m", wider="q2_k", output="iq2_xxs"),
    _of_few_bits("IQ2_XXS", 19, "iq2_xxs", wider="q2_k", output="iq2_xxs"),
    _of_few_bits("IQ2_XS", 20, "iq2_xs", wider="q2_k", output="iq2_xs"),
    _of_few_bits("IQ2_S", 28, "iq2_xs", wider="iq3_s", output="iq3_s"),
    _of_few_bits("IQ2_M", 29, "iq2_s", wider="iq3_s", output="iq3_s"),
    _preset(
        "IQ3_XXS",
        23,
        "iq3_xxs",
        head=[("q5_k",)],
        embedding=[("iq3_s",)],
        value=[("q4_k", _shared_by_four), ("iq3_s", _not(_imatrix))],
        key=[("iq2_s",)],
        query=[("iq2_s",)],
        attention_output=[_MIXTRAL_OUTPUT, ("iq3_s", _not(_falcon))],
        down=[("q4_k", _first_eighth, _not(_imatrix)), ("q3_k", _not(_imatrix))],
    ),
    _preset(
        "IQ3_XS",
        22,
        "iq3_s",
        value=[("q4_k", _shared_by_four)],
        key=[("iq3_xxs",)],
        query=[("iq3_xxs",)],
        attention_output=[_MIXTRAL_OUTPUT],
        gate=[("iq3_xxs", _middle)],
        up=[("iq3_xxs", _middle)],
    ),
    _preset(
        "IQ3_S", 26, "iq3_s", value=[("q4_k", _shared_by_four)], attention_output=[_MIXTRAL_OUTPUT]
    ),
    _preset(
        "IQ3_M",
        27,
        "iq3_s",
        value=[("q4_k",)],
        attention_output=[_MIXTRAL_OUTPUT, ("q4_k", _not(_falcon))],
        down=[("q4_k", _first_eighth), ("q4_k", _eight_experts, _favoured)],
    ),
    _preset("IQ4_NL", 25, "iq4_nl", **_NONLINEAR),
    _preset("IQ4_XS", 30, "iq4_xs", **_NONLINEAR),
    _preset("Q1_0", 40, "q1_0"),
    _preset("Q2_0", 41, "q2_0", embedding=[("q4_k",)]),
    _preset("TQ1_0", 36, "tq1_0", embedding=[("q4_k",)]),
    _preset("TQ2_0", 37, "tq2_0", embedding=[("q4_k",)]),
    _preset("MXFP4_MOE", 38, "mxfp4"),
    _preset("F16", 1, "f16"),
    _preset("BF16", 32, "bf16"),
    _preset("F32", 0, "f32"),
    Preset("COPY", None, None),
]
PRESETS = {row.name: row for row in _ROWS}

_MEDIUM = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_ALIASES = _MEDIUM | FLOAT_ALIASES

FILE_TYPES = {
    **{name.lower(): row.file_type for name, row in PRESETS.items() if row.base},
    **{kind: PRESETS[name.upper()].file_type for kind, name in _MEDIUM.items()},
    **{"mxfp4": 38, "nvfp4": 39, "f8_e4m3": 42},
}
"""By a file's commonest type, the `general.file_type` that llama.cpp would guess."""


def find_preset(name: str) -> Preset:
    spelled = _ALIASES.get(full_name(name), name.lower())
    if spelled.upper() not in PRESETS:
        raise OptionError(str(unknown_name("GGUF preset", name, [*map(str.lower, PRESETS)])))
    return PRESETS[spelled.upper()]


def needing_importance(preset: str | None) -> frozenset[str]:
    """The types that llama-quantize refuses to write under this preset without importance."""
    return NEED_IMPORTANCE | ({"q2_k"} if preset == "Q2_K_S" else set())
