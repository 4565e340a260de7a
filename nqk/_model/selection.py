"""Which tensors the user picks, in a file of any container or in a loaded model."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nqk._errors import OptionError, keyword


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether some pattern is the name, or matches a run of its parts as the shell would.

    Parts lie between dots or slashes.
    """
    dotted = f".{name}.".replace("/", ".")
    runs = {pattern: pattern.replace("/", ".").strip(".") for pattern in patterns}
    return name in runs or any(run and fnmatchcase(dotted, f"*.{run}.*") for run in runs.values())


@dataclass(frozen=True)
class Selection:
    include: Collection[str] = ()
    exclude: Collection[str] = ()

    def reason_to_keep(self, *names: str, by_default: str | None = None) -> str | None:
        """Why the tensor with these names stays as it is, or None if it is to be quantized.

        `by_default` says what it is, if tensors of its kind are kept unless they are included.
        """
        if any(matches(name, self.exclude) for name in names):
            return f"matches {keyword('exclude')}"
        if by_default and not any(matches(name, self.include) for name in names):
            return f"{by_default}, kept unless {keyword('include')} names it"
        return None

    def check(self, names: Collection[str]) -> None:
        """Refuses a pattern that matches none of the names, since it is most likely misspelt."""
        example = f", and names like {[*names][-1]}" if names else ""
        for option, patterns in vars(self).items():
            for pattern in (p for p in patterns if not any(matches(name, [p]) for name in names)):
                raise OptionError(
                    f"{keyword(option)} {pattern!r} matches no tensor; patterns are like the"
                    f" shell's{example}"
                )
