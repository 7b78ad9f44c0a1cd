"""Addition of imported contents to a data directory, as new files with only the new items."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, permutations
from pathlib import Path
from typing import NamedTuple

from udgraft.data import word_lists
from udgraft.data.word_lists import LEXICON_DIRECTORY, LEXICON_SUFFIX, WordEntry
from udgraft.errors import InputError
from udgraft.importing.contents import Contents, TranslatedText
from udgraft.io.files import check_writable, read_lines, write_text
from udgraft.io.formats import describe_unread_format, detect_file_format
from udgraft.io.locking import hold_lease
from udgraft.io.logging import format_count, log_warning
from udgraft.io.manifest import format_corpus_name
from udgraft.text.corpora import list_raw_texts
from udgraft.text.parallel import find_language_files, group_parallel_files
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.languages import Language

SUBDIRECTORIES = ("raw", "parallel", LEXICON_DIRECTORY)
LOCK_FILE = ".import-lock"
MAX_NAME_CHARACTERS = 50


class Addition(NamedTuple):
    """The items of one type that an imported file has, and the files that got the new ones."""

    description: str
    known_count: int  # of items that the directory or an earlier row already had
    paths: list[Path]


def store_contents(
    directory: Path, language: Language, imports: Sequence[Contents]
) -> list[list[Addition]]:
    """Write what `imports` add to the data `directory`, and return each one's additions."""
    for name in SUBDIRECTORIES:
        check_writable(directory / name / LOCK_FILE)
    directory.mkdir(parents=True, exist_ok=True)
    conflict_error = InputError("another import is writing to this directory", directory)
    with hold_lease(directory / LOCK_FILE, conflict_error):
        store = _Store(directory, language)
        return [[*store.add_contents(contents)] for contents in imports]


def warn_about_unimported_files(directory: Path) -> None:
    """Log a warning for each office or markup file in the data `directory` that is not imported."""
    paths = [*chain.from_iterable((directory / name).glob("*") for name in ("", *SUBDIRECTORIES))]
    formats = {
        path: detect_file_format(path)
        for path in paths
        if path.is_file() and os.access(path, os.R_OK)
    }
    stored_names = {
        path.name.partition(".")[0]
        for path, name in formats.items()
        if not name and path.parent != directory
    }
    for path, name in sorted(formats.items()):
        is_hidden = path.name.startswith((".", "~$"))
        if (
            name
            and not is_hidden
            and _get_output_name(path.name.partition(".")[0]) not in stored_names
        ):
            log_warning(f"is not used, since it {describe_unread_format(name)}", path)


def _get_output_name(name: str) -> str:
    return format_corpus_name(name)[:MAX_NAME_CHARACTERS].strip("-") or "imported"


class _Store:
    """The items that a data directory has for one language."""

    def __init__(self, directory: Path, language: Language):
        self._directory, self._code = directory, language.code
        raw_lines = chain.from_iterable(map(_read_text_lines, list_raw_texts(directory, language)))
        self._line_hashes = {*map(hash, raw_lines)}
        self._pair_hashes = {*map(hash, _iterate_stored_pairs(directory, language))}
        paths = find_language_files(directory / LEXICON_DIRECTORY, language, LEXICON_SUFFIX)
        self._entries = {*chain.from_iterable(map(word_lists.read_word_list, paths))}

    def add_contents(self, contents: Contents) -> Iterator[Addition]:
        name = _get_output_name(contents.name or contents.path.name.partition(".")[0])
        if contents.texts:
            yield self._add_lines(name, [text for text, _ in contents.texts])
        if pairs := [row for row in contents.texts if row[1]]:
            yield self._add_pairs(name, pairs)
        if contents.entries:
            yield self._add_entries(name, contents.entries)

    def _add_lines(self, name: str, lines: list[str]) -> Addition:
        new_lines = [line for line in lines if _add_hash(self._line_hashes, line)]
        paths = self._reserve_paths("raw", name, [self._code], ".txt") if new_lines else []
        for path in paths:
            _write_lines(path, new_lines)
        description = f"{format_count(len(lines), 'line')} of text"
        return Addition(description, len(lines) - len(new_lines), paths)

    def _add_pairs(self, name: str, pairs: list[TranslatedText]) -> Addition:
        known, paths = self._pair_hashes, []
        rows = [
            (text, {code: x for code, x in row.items() if _add_hash(known, (text, code, x))})
            for text, row in pairs
        ]
        known_count = sum(not row for _, row in rows)
        while rows := [row for row in rows if row[1]]:
            # All sides of a corpus must end on the same line, so the fullest row goes last.
            rows.append(rows.pop(max(range(len(rows))[::-1], key=lambda i: len(rows[i][1]))))
            codes = [*rows[-1][1]]
            selected = [row for row in rows if not row[1].keys().isdisjoint(codes)]
            *sources, target = self._reserve_paths("parallel", name, [*codes, self._code], ".txt")
            for code, path in zip(codes, sources, strict=True):
                _write_lines(path, (row.pop(code, "") for _, row in selected))
            _write_lines(target, (text for text, _ in selected))
            paths += [target, *sources]
        return Addition(format_count(len(pairs), "sentence pair"), known_count, paths)

    def _add_entries(self, name: str, entries: list[WordEntry]) -> Addition:
        new_entries = [entry for entry in dict.fromkeys(entries) if entry not in self._entries]
        self._entries.update(new_entries)
        paths = []
        if new_entries:
            paths = self._reserve_paths(LEXICON_DIRECTORY, name, [self._code], LEXICON_SUFFIX)
            word_lists.write_word_list(paths[0], new_entries)
        description = f"a lexicon of {len(entries):,} {'entry' if len(entries) == 1 else 'entries'}"
        if tagged_count := sum(bool(word_lists.get_allowed_tags(x[2])) for x in entries):
            description += f", {tagged_count:,} with a known part of speech"
        return Addition(description, len(entries) - len(new_entries), paths)

    def _reserve_paths(
        self, subdirectory: str, name: str, codes: list[str], suffix: str
    ) -> list[Path]:
        """Return a path for each of `codes`, with a number after `name` if it is in use."""
        directory = self._directory / subdirectory
        # In `parallel/`, all files with one name are one corpus, whatever their languages.
        label = "" if subdirectory == "parallel" else f".{self._code}."
        used_names = {
            "_".join(path.name.partition(".")[0].lower().split())
            for path in directory.glob("*")
            if label in path.name.lower()
        }
        names = chain([name], (f"{name}-{number}" for number in count(2)))
        name = next(candidate for candidate in names if candidate not in used_names)
        return [directory / f"{name}.{code}{suffix}" for code in codes]


def _add_hash(hashes: set[int], item: object) -> bool:
    """Add the 64-bit hash of `item` to `hashes`, and return whether it is new."""
    size = len(hashes)
    hashes.add(hash(item))
    return len(hashes) > size


def _read_text_lines(path: Path) -> Iterator[str]:
    with suppress(InputError):  # An unreadable file is reported by the commands that need it.
        yield from map(normalize_line, read_lines(path))


def _iterate_stored_pairs(directory: Path, language: Language) -> Iterator[tuple[str, str, str]]:
    """Yield each text of `language` in `parallel/`, with a language code and its translation."""
    for sides in group_parallel_files(directory / "parallel").values():
        for target, path in permutations(sides, 2):
            if sides[target] == language:
                rows = zip(_read_text_lines(target), _read_text_lines(path), strict=False)
                yield from ((text, sides[path].code, line) for text, line in rows)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with write_text(path) as file:
        file.writelines(f"{line}\n" for line in lines)
