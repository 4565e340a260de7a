"""The formats that a safetensors checkpoint can be written in, with their options."""

from dataclasses import dataclass

from nqk._errors import whole_number
from nqk._files.errors import OptionError
from nqk._files.recipes import ROW, Recipe
from nqk._formats import FORMATS

FLOAT8 = "float8_e4m3fn"
CASTS = ("bfloat16", "float16", "float32")
DEFAULT_BLOCKS = {"int4": 32, "int8": ROW, FLOAT8: ROW}
_ALIASES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "float8": FLOAT8}


@dataclass(frozen=True)
class Scheme:
    format: str
    block: int = ROW
    symmetric: bool = True

    def __str__(self) -> str:
        """As `nqk report --format` spells it."""
        return str(self.recipe())

    def recipe(self, scale_dtype: str | None = None) -> Recipe:
        row = FORMATS[self.format]
        if self.is_cast:
            return Recipe(row)
        return Recipe(row, self.block, self.symmetric and self.is_integer, scale_dtype)

    @property
    def is_cast(self) -> bool:
        return self.format in CASTS

    @property
    def is_integer(self) -> bool:
        return self.format.startswith("int")

    @property
    def bits(self) -> int:
        """Of one code."""
        return 4 if self.format == "int4" else 8


def choose_scheme(format: str, block: int | None, symmetric: bool) -> Scheme:
    name = _ALIASES.get(format.lower(), format.lower())
    if name in CASTS:
        if block is not None or symmetric:
            option = "--symmetric" if symmetric else "--block"
            raise OptionError(f"{option} does not apply to {name}, which is a cast with no scales")
        return Scheme(name)
    if name not in DEFAULT_BLOCKS:
        raise OptionError(
            f"safetensors cannot be written as {format!r}; choose from int4, int8, float8,"
            f" {', '.join(CASTS)} (presets such as Q4_K_M need a GGUF source)"
        )
    block = DEFAULT_BLOCKS[name] if block is None else whole_number(block, "block")
    if block < 1 and block != ROW:
        raise OptionError(f"block must be positive, or {ROW} for whole rows, not {block}")
    return Scheme(name, block, bool(symmetric) or name == FLOAT8)
