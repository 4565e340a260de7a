"""What a benchmark case is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Call = Callable[[], Any]
Setup = Callable[[int], Call]
"""Takes the matrix's side, prepares inputs and buffers, and returns the call to time."""


@dataclass(frozen=True)
class Arranged:
    """A call whose plain time would mislead."""

    call: Call
    share: float = 1.0
    """How much of the case's work it does. Its time is divided by this."""
    reset: Call | None = None
    """Restores, before each call and untimed, an input that the call uses up."""

    def __call__(self) -> Any:
        if self.reset:
            self.reset()
        return self.call()


@dataclass(frozen=True)
class Work:
    """One job, as nqk and each of its peers do it."""

    contenders: dict[str, Setup]
    """By name; "nqk" is ours."""
    error: Callable[[int, Any], float] | None = None
    """Takes the side and a contender's result, where results may differ in quality."""


@dataclass(frozen=True)
class Case:
    """A row of the suite. Peers without a goal are timed and shown all the same."""

    name: str
    work: Work
    within: dict[str, float] = field(default_factory=dict)
    """nqk takes at most this many times a peer's time."""
    faster: dict[str, float] = field(default_factory=dict)
    """nqk is at least this many times as fast as a peer."""
    error_within: float | None = None
    """nqk's error is at most this many times that of each peer that has a goal."""
    side: int = 4096
    is_compared: bool = True
    """Whether it is also timed beside earlier code, which a repeat of another case need not be."""

    def __post_init__(self) -> None:
        if absent := {"nqk", *self.within, *self.faster} - set(self.work.contenders):
            raise ValueError(f"{self.name} has no contender named {', '.join(sorted(absent))}")


@dataclass(frozen=True)
class MemoryCase:
    """A call without `out=`, and how much it may allocate beyond its output."""

    name: str
    setup: Setup
    allowance: float
    unit: str = "output"
    """What the allowance counts: "output", or "Hessian" for a float32 matrix of the case's side."""
    side: int = 4096
