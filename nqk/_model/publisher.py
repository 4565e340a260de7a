"""What a container tells of its files to those who will run or publish them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nqk._model.plan import Plan

Commands = dict[str, list[str]]
"""Lines for a shell, by the program that they run a model in."""


class Recipe(NamedTuple):
    """The command or the call that made a release. It names files without their folders."""

    language: str
    text: str


class Publisher(ABC):
    """A container that has one can write a release: a folder of several files of one model."""

    @abstractmethod
    def claims(self, format: str) -> bool:
        """Whether only this container has the format, so that a folder of it is a release."""

    @abstractmethod
    def file_name(self, source: str, label: str) -> str:
        """The name of one file of a release. The label tells it from the others."""

    @abstractmethod
    def documents(
        self, source: str, base: str | None, plans: Mapping[str, Plan], recipe: Recipe
    ) -> tuple[dict[str, str], list[str]]:
        """The texts that go beside the files, by name, and notes. Plans go by file name.

        `source` and `base` are the request's.
        """

    @abstractmethod
    def reason_not_to_replace(self, folder: Path) -> str | None:
        """What an existing folder holds that is no part of an earlier release."""

    @abstractmethod
    def commands(self, plans: Mapping[str, Plan], *, is_release: bool) -> Commands:
        """How to run a lone file, or one of a release. Plans go by their files' paths."""
