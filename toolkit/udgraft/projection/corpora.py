"""Discovery, screening and sampling of the parallel corpora in a data directory."""

import heapq
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from udgraft.data.word_lists import (
    LEXICON_DIRECTORY,
    LEXICON_SUFFIX,
    TranslationWeights,
    WordEntry,
    compute_headword_fraction,
    compute_translation_weights,
    read_word_list,
)
from udgraft.errors import InputError
from udgraft.io.files import read_lines
from udgraft.io.logging import log_warning
from udgraft.io.manifest import read_source_ranks
from udgraft.text.corpora import find_raw_text
from udgraft.text.filtering import SentenceFilter, has_corrupt_characters
from udgraft.text.parallel import (
    find_language_files,
    group_parallel_files,
    merge_verse_ranges,
    parse_parallel_filename,
    validate_line_endings,
    zip_parallel_lines,
)
from udgraft.text.pretokenized import read_text_lines
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.languages import Language

MAX_LENGTH_RATIO = 6  # Of a translation to its target sentence, in characters.
MAX_REFERENCE_LINES, MAX_REFERENCE_LINE_LENGTH = 5000, 1000
WORD_LIST_HEADWORD_FRACTION = 0.8

# One file of `data.word_lists`, or a file of words and the files of their translations.
WordListFiles = list[Path]


@dataclass(frozen=True)
class ParallelCorpus:
    name: str
    target: Path
    sources: dict[str, Path]  # by language code
    reference: Path  # raw text in the target language
    priority: int = 0  # Lower values are sampled first.

    @property
    def input_paths(self) -> list[Path]:
        return [self.target, *self.sources.values(), self.reference]


class ParallelRow(NamedTuple):
    sampling_key: tuple[int, bytes]  # the corpus's priority, and the sentence's seeded hash
    row_id: str
    text: str
    translations: dict[str, str]  # by language code


class ShiftedRun(NamedTuple):
    file: str
    first_line: int
    last_line: int


def find_parallel_corpora(
    data_directory: Path, language: Language, teacher_languages: Set[str]
) -> list[ParallelCorpus]:
    """Return the corpora of sentences that include `language`.

    A corpus's sources are its sides in `teacher_languages`, or all other sides if there are none.
    """
    for path in sorted((data_directory / "parallel").glob("[!.]*")):
        if not parse_parallel_filename(path) and any(map(language.has_alias, path.name.split("."))):
            log_warning(f"ignored: the file name must match <corpus>.{language.code}.txt", path)
    corpora = []
    for name, sides in group_parallel_files(data_directory / "parallel").items():
        targets, others = _split_sides(sides, language)
        if not targets:
            continue
        if len(targets) > 1 or len({sides[path].code for path in others}) < len(others):
            message = f"corpus {name!r} has two files for one language; remove one"
            raise InputError(message, data_directory / "parallel")
        if not others:
            log_warning(f"ignored: corpus {name!r} has no file in another language", targets[0])
            continue
        if _is_word_list([targets[0], *others]):
            continue
        parsable = [path for path in others if any(map(sides[path].has_alias, teacher_languages))]
        sources = {sides[path].code: path for path in parsable or others}
        reference = find_raw_text(data_directory, language)
        priority = read_source_ranks(targets[0]).get_rank(1)
        corpora.append(ParallelCorpus(name, targets[0], sources, reference, priority))
    return corpora


def find_word_lists(data_directory: Path, language: Language) -> list[WordListFiles]:
    """Return the word lists of `language`: imported ones, and corpora of one word a line."""
    paths = find_language_files(data_directory / LEXICON_DIRECTORY, language, LEXICON_SUFFIX)
    word_lists = [[path] for path in paths]
    for sides in group_parallel_files(data_directory / "parallel").values():
        targets, others = _split_sides(sides, language)
        if targets and others and _is_word_list([targets[0], *others]):
            word_lists.append([targets[0], *others])
    return word_lists


def _split_sides(sides: dict[Path, Language], language: Language) -> tuple[list[Path], list[Path]]:
    """Return a corpus's files that best match `language`, and those in other languages."""
    targets = language.select_best_matches({path: side.label for path, side in sides.items()})
    return targets, [path for path, side in sides.items() if not language.has_alias(side.label)]


def read_word_lists(word_lists: Sequence[WordListFiles]) -> list[WordEntry]:
    entries = []
    for paths in word_lists:
        if len(paths) == 1:
            entries += read_word_list(paths[0])
        else:
            entries += (WordEntry(form, x) for form, *row in read_rows(paths) for x in row if form)
    return entries


def read_translation_weights(word_lists: Sequence[WordListFiles]) -> TranslationWeights:
    return compute_translation_weights(read_word_lists(word_lists))


def sample_parallel_rows(
    corpora: Sequence[ParallelCorpus],
    sentence_filter: SentenceFilter,
    max_count: int,
    on_shifted_run: Callable[[ShiftedRun], None] = lambda run: None,
) -> list[ParallelRow]:
    """Return up to `max_count` usable rows, by corpus priority and then in seeded random order.

    `sentence_filter` counts the dropped rows by reason.
    """
    corpora = sorted(corpora, key=lambda corpus: corpus.priority)
    rows = (
        row
        for corpus in corpora
        for row in _iterate_usable_rows(corpus, sentence_filter, on_shifted_run)
    )
    return heapq.nsmallest(max_count, rows, key=lambda row: row.sampling_key)


def read_rows(paths: Sequence[Path]) -> Iterator[list[str]]:
    """Yield the normalized lines of `paths` row by row. A corrupt source line becomes blank."""
    sides = [map(normalize_line, validate_line_endings(read_lines(path), path)) for path in paths]
    for text, *lines in merge_verse_ranges(zip_parallel_lines(paths, sides)):
        yield [text, *("" if has_corrupt_characters(x) else x for x in lines)]


def read_reference(path: Path) -> list[str]:
    """Return the start of the raw text in `path`, as a reference for language identification."""
    lines = islice(read_text_lines(path), MAX_REFERENCE_LINES)
    return [line[:MAX_REFERENCE_LINE_LENGTH] for line in lines]


def _is_word_list(paths: Sequence[Path]) -> bool:
    """Return whether the first two of `paths`, a text and a translation, have a word a line."""
    statuses = [path.stat() for path in paths[:2]]
    return _has_headwords(tuple(paths[:2]), tuple((s.st_size, s.st_mtime_ns) for s in statuses))


@lru_cache(maxsize=1024)
def _has_headwords(paths: tuple[Path, ...], _signatures: tuple[tuple[int, int], ...]) -> bool:
    """The result is cached, since planning asks once for each stage that reads the corpus."""
    rows = zip(*(map(normalize_line, read_lines(path)) for path in paths), strict=False)
    return compute_headword_fraction(rows) >= WORD_LIST_HEADWORD_FRACTION


def _iterate_usable_rows(
    corpus: ParallelCorpus,
    sentence_filter: SentenceFilter,
    on_shifted_run: Callable[[ShiftedRun], None],
) -> Iterator[ParallelRow]:
    """Yield the rows that pass `sentence_filter`, each with its defect-free translations."""
    # Imported here because it loads numba and scipy.
    from udgraft.projection.screening import (
        DROP_REASONS,
        Defect,
        find_defects,
        find_runs,
        log_defects,
    )

    paths = [corpus.target, *corpus.sources.values()]
    if not (row_count := sum(1 for _ in read_rows(paths))):
        return
    defects = find_defects(read_rows(paths), row_count, read_reference(corpus.reference))
    for source, source_defects in zip(paths[1:], defects, strict=True):
        log_defects(source_defects, [corpus.target, source])
        for run in find_runs(source_defects, Defect.SHIFTED):
            on_shifted_run(ShiftedRun(source.name, run[0] + 1, run[-1] + 1))
    rows = sentence_filter.leak_filter.mark_leaks(read_rows(paths), key=lambda row: row[0])
    for index, ((text, *lines), is_leak) in enumerate(rows):
        sides = zip(corpus.sources, lines, defects[:, index], strict=True)
        translations = {code: line for code, line, defect in sides if not defect}
        if not translations:
            sentence_filter.record_drop(DROP_REASONS[Defect(int(defects[:, index].max()))])
        elif max(map(len, translations.values())) > MAX_LENGTH_RATIO * max(len(text), 50):
            sentence_filter.record_drop("have a far longer translation")
        elif sampling_hash := sentence_filter.filter_sentence(text, is_leak):
            row_id = f"{corpus.name}-{index + 1}"
            yield ParallelRow((corpus.priority, sampling_hash), row_id, text, translations)
