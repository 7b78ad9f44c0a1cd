"""Sampling of a language's raw text into sentences to annotate and sentences for EM."""

import heapq
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import logger
from udgraft.io.manifest import read_source_ranks
from udgraft.runs.recipe import Limit, resolve_limit
from udgraft.text.filtering import SentenceFilter
from udgraft.text.layout import LAYOUT_DESCRIPTIONS, assign_line_layouts
from udgraft.text.parallel import blank_range_marker, find_language_files
from udgraft.text.pretokenized import read_text_lines
from udgraft.text.tokenization import normalize_line
from udgraft.treebank.conllu import has_conllu_suffix
from udgraft.treebank.languages import Language
from udgraft.treebank.sentence import Sentence

MIN_EM_FRACTION = 0.1


@dataclass
class RawTextSample:
    unlabelled_sentences: list[Sentence]
    em_sentences: list[Sentence]


class _Candidate(NamedTuple):
    source_rank: int
    sampling_hash: bytes
    sentence_id: int
    text: str


def find_raw_text(data_directory: Path, language: Language) -> Path:
    """Return the first of `list_raw_texts`, or raise `InputError` if there is none."""
    if not (paths := list_raw_texts(data_directory, language)):
        hint = "create this file from sentences or paragraphs, or run `udgraft import`"
        message = f"no raw text for {language.name}: {hint}"
        raise InputError(message, data_directory / "raw" / f"{language.code}.txt")
    return paths[0]


def list_raw_texts(data_directory: Path, language: Language) -> list[Path]:
    """Return `raw/<lang>.txt`, and then each `raw/<name>.<lang>.txt`, largest first.

    The files may be compressed, end in `.conllu` instead, and be named with any alias of
    `language`.
    """
    directory = data_directory / "raw"
    main_paths, other_paths = [], []
    for suffix in (".conllu", ".txt"):
        paths = language.select_best_matches(
            {
                path: name.removesuffix(suffix)
                for path in sorted(directory.glob("*"))
                if (name := strip_compression_suffix(path).lower()).endswith(suffix)
            }
        )
        if len(paths) > 1:
            names = " and ".join(path.name for path in paths)
            raise InputError(f"{names} all match {language.name}; concatenate them", directory)
        main_paths += paths
        other_paths += find_language_files(directory, language, suffix)
    return main_paths + sorted(other_paths, key=lambda path: -path.stat().st_size)


def sample_raw_text(
    paths: Sequence[Path], sentence_filter: SentenceFilter, tree_count: int, fit_sentences: Limit
) -> RawTextSample:
    """Return disjoint samples of up to `tree_count` and `fit_sentences` sentences from `paths`.

    Both samples take the best-ranked source corpus first. Within a rank, they start at opposite
    ends of the sampling hash order, so a larger `tree_count` extends the smaller sample.
    Memory holds the text of the samples, not of the file.
    """
    max_em_count = resolve_limit(fit_sentences)
    candidates: list[_Candidate] = []
    ranked_texts = (
        (source_ranks.get_rank(line_number), text)
        for path, source_ranks in zip(paths, map(read_source_ranks, paths), strict=True)
        for line_number, text in _read_sentence_texts(path, sentence_filter)
    )
    marked = sentence_filter.leak_filter.mark_leaks(ranked_texts, key=itemgetter(1))
    for sentence_id, ((rank, text), is_leak) in enumerate(marked, 1):
        if text and (sampling_hash := sentence_filter.filter_sentence(text, is_leak)):
            candidates.append(_Candidate(rank, sampling_hash, sentence_id, text))
        if max_em_count and len(candidates) > 2 * (tree_count + max_em_count):
            candidates.sort()
            candidates[tree_count:] = _select_for_em(candidates[tree_count:], max_em_count)
    candidates.sort()
    total_count, drop_counts = sentence_filter.sentence_count, sentence_filter.drop_counts
    usable_count = total_count - drop_counts.total()
    if usable_count < 2:
        reasons = "".join(f"; {count:,} {reason}" for reason, count in drop_counts.items())
        message = f"{usable_count} usable sentences among {total_count:,}{reasons}"
        raise InputError(message, paths[0])
    max_em_count = max_em_count or usable_count
    reserved_count = min(math.ceil(usable_count * MIN_EM_FRACTION), max_em_count)
    tree_count = min(tree_count, usable_count - reserved_count)

    def build_sentence(candidate: _Candidate) -> Sentence:
        sentence = sentence_filter.pipeline.tokenize_line(candidate.text)
        sentence.comments.insert(0, f"# sent_id = {candidate.sentence_id}")
        return sentence

    samples = candidates[:tree_count], _select_for_em(candidates[tree_count:], max_em_count)
    return RawTextSample(*([*map(build_sentence, sample)] for sample in samples))


def _select_for_em(candidates: list[_Candidate], count: int) -> list[_Candidate]:
    return heapq.nlargest(count, candidates, key=lambda c: (-c.source_rank, c.sampling_hash))


def _read_sentence_texts(path: Path, sentence_filter: SentenceFilter) -> Iterator[tuple[int, str]]:
    """Yield each sentence with its line number. In the "text" layout, blank lines are included."""
    layout, lines = assign_line_layouts(
        map(blank_range_marker, read_text_lines(path)),
        "text" if has_conllu_suffix(path) else sentence_filter.settings.layout,
        path,
        "text.layout=",
    )
    if layout != "text":
        logger.info("%s: %s (text.layout=%s).", path, LAYOUT_DESCRIPTIONS[layout], layout)
    groups = groupby(enumerate(lines, 1), key=lambda item: item[1][1] in ("text", "tokens"))
    for is_line_based, group in groups:
        if is_line_based:
            yield from ((line_number, normalize_line(line)) for line_number, (line, _) in group)
            continue
        first_line_number, first = next(group)
        normalized = (
            (unicodedata.normalize("NFC", line).rstrip() + "\n", line_layout)
            for line, line_layout in chain([first], map(itemgetter(1), group))
        )
        for sentence in sentence_filter.pipeline.segment_lines(normalized, "prose", path):
            yield first_line_number + (sentence.line or 1) - 1, sentence.get_comment("text") or ""
