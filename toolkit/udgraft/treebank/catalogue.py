"""The treebanks of a UD release, with their languages, splits and sizes."""

import re
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from udgraft.errors import InputError
from udgraft.io.files import read_lines, read_text, strip_compression_suffix
from udgraft.treebank.files import is_file_without_text
from udgraft.treebank.languages import UD_FILE_NAME, Language, resolve_language

ResourceLevel = Literal["zero-shot", "few-shot", "high-resource"]

# Mao et al. state no threshold. Their largest few-shot language has 2,494 training sentences.
FEW_SHOT_SENTENCES = 3000

_LICENCE_LINE = re.compile(r"^License:[ \t]*(\S.*?)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Treebank:
    name: str  # "Breton-KEB"
    language: Language
    train: tuple[Path, ...]
    dev: tuple[Path, ...]
    test: tuple[Path, ...]

    @cached_property
    def training_sentence_count(self) -> int:
        return sum(line.startswith("1\t") for path in self.train for line in read_lines(path))

    @cached_property
    def has_training_text(self) -> bool:
        return not all(map(is_file_without_text, self.train))

    def has_alias(self, label: str) -> bool:
        """Return whether `label` is this treebank's name, directory, file name or file prefix."""
        file_names = [path.name.lower() for path in self.train + self.dev + self.test]
        aliases = [self.name.lower(), *(name.partition("-ud-")[0] for name in file_names)]
        return Path(label.strip()).name.lower().removeprefix("ud_").partition("-ud-")[0] in aliases


class Catalogue:
    """The treebanks in the `UD_<Language>-<Name>` subdirectories of `directory`, if it exists."""

    def __init__(self, directory: Path):
        self.directory = directory
        subdirectories = (path for path in sorted(directory.glob("UD_*")) if path.is_dir())
        self.treebanks = [*filter(None, map(_read_treebank, subdirectories))]
        self.reported_labels: set[str] = set()  # A label without a treebank is reported once.

    def find_treebank(self, label: str) -> Treebank | None:
        """Return the treebank that `label` names in any spelling, or None."""
        return next((treebank for treebank in self.treebanks if treebank.has_alias(label)), None)

    def promote_dev_sets(self, labels: Iterable[str]) -> Catalogue:
        """Return a copy in which each of `labels` without a training set trains on its dev set."""
        named, promoted = [*map(self.find_treebank, labels)], copy(self)
        promoted.treebanks = [
            replace(t, train=t.dev, dev=()) if t in named and not t.train else t
            for t in self.treebanks
        ]
        return promoted

    def resolve_language(self, label: str) -> Language:
        """Return the language that `label` names, under UD's name if it has a treebank."""
        if treebank := self.find_treebank(label):
            return treebank.language
        language = resolve_language(label)
        ud_name = label.strip().lower().removeprefix("ud_").partition("-")[0].replace("_", " ")
        for known in (treebank.language for treebank in self.treebanks):
            if known == language:
                return replace(known, label=language.label)
            if known.name.lower() == ud_name:
                return known
        return language

    def get_treebanks(self, language: Language) -> list[Treebank]:
        """Return the treebanks of `language`."""
        return [t for t in self.treebanks if t.language.treebank_code == language.treebank_code]

    def get_resource_level(self, language: Language) -> ResourceLevel:
        """Classify `language` by the number of training sentences in its treebanks."""
        sentence_count = sum(t.training_sentence_count for t in self.get_treebanks(language))
        if not sentence_count:
            return "zero-shot"
        return "few-shot" if sentence_count < FEW_SHOT_SENTENCES else "high-resource"

    def get_held_out_files(self, language: Language) -> list[Path]:
        """Return the dev and test files of all treebanks of `language`."""
        return [path for t in self.get_treebanks(language) for path in t.dev + t.test]


def get_language_code(path: Path) -> str:
    """Return the language code of a file named like `br_keb-ud-test.conllu`, or ""."""
    if not (match := UD_FILE_NAME.fullmatch(strip_compression_suffix(path))):
        return ""
    try:
        return resolve_language(match["code"]).code
    except InputError:
        return match["code"].lower()


def read_licence(path: Path) -> str:
    """Return the licence stated in the README of the UD directory that contains `path`."""
    for readme in sorted(path.parent.glob("README*")) if path.parent.name.startswith("UD_") else []:
        if match := _LICENCE_LINE.search(read_text(readme)):
            return match[1]
    return "not stated"


def _read_treebank(directory: Path) -> Treebank | None:
    files_by_split: dict[str, dict[str, Path]] = {"train": {}, "dev": {}, "test": {}}
    codes = set()
    for path in sorted(directory.iterdir()):
        if match := UD_FILE_NAME.fullmatch(file_name := strip_compression_suffix(path)):
            # A file and its compressed copy count once.
            files_by_split[match["split"].lower()].setdefault(file_name, path)
            codes.add(get_language_code(path))
    if not codes:
        return None
    if len(codes) > 1:
        message = f"contains files of several languages: {', '.join(sorted(codes))}"
        raise InputError(message, directory)
    name = directory.name.removeprefix("UD_")
    language = resolve_language(codes.pop())
    ud_name = name.partition("-")[0].replace("_", " ")
    language = replace(language, name=ud_name, aliases=language.aliases | {ud_name.lower()})
    return Treebank(name, language, *(tuple(files.values()) for files in files_by_split.values()))
