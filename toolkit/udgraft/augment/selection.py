"""The alignment stage: selection of the parallel sentences that get trees, and their storage.

The sentences go to a CoNLL-U file. The tokens and alignments of their translations go to a JSON
file, keyed by `sent_id`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from udgraft.data.word_lists import TranslationWeights
from udgraft.io.files import path_exists, write_json, write_text
from udgraft.io.versioning import read_versioned_json
from udgraft.parser.tokenization import normalize_form
from udgraft.projection.aligners import align_statistically, has_enough_evidence, rank_by_coverage
from udgraft.projection.alignment import (
    AlignmentMatrix,
    SentencePair,
    compute_coverage,
    parse_alignment,
)
from udgraft.projection.corpora import ParallelRow
from udgraft.runs.recipe import ProjectionSettings
from udgraft.text.pipeline import Pipeline
from udgraft.text.segmenters import AutoSegmenter
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.sentence import Row, Sentence

# Selecting only the best would favour formulaic sentences and the most repetitive corpus.
BEST_COVERED_FRACTION = 0.25
FORMAT_VERSION = 1
# In a format-1 run, `# links_<lang>` comments hold the alignments.
LINK_COMMENT_PREFIX = "# links_"


class StoredTranslation(NamedTuple):
    """A tokenized translation, and its sparse alignment with scores rounded to two decimals."""

    language: str
    tokens: list[str]
    cell_indices: list[int]  # into the flattened (target words, tokens) matrix
    percentages: list[int]

    @classmethod
    def from_alignment(cls, language: str, tokens: list[str], alignment: AlignmentMatrix) -> Self:
        percentages = np.rint(100 * alignment.ravel().astype(np.float64)).astype(int)
        cell_indices = np.flatnonzero(percentages)
        return cls(language, tokens, cell_indices.tolist(), percentages[cell_indices].tolist())

    def build_alignment(self, target_word_count: int) -> AlignmentMatrix:
        alignment = np.zeros((target_word_count, len(self.tokens)), np.float32)
        alignment.flat[self.cell_indices] = np.array(self.percentages) / 100
        return alignment

    def build_sentence(self) -> Sentence:
        return Sentence([Row(str(word_id), form) for word_id, form in enumerate(self.tokens, 1)])


class _AlignmentFile(BaseModel):
    format: int
    translations: dict[str, list[StoredTranslation]]


def write_aligned_corpus(
    rows: Sequence[ParallelRow],
    settings: ProjectionSettings,
    tree_count: int,
    pipeline: Pipeline,
    language_code: str,
    *,
    conllu_path: Path,
    alignments_path: Path,
    glosses_path: Path,
    priors: Mapping[str, Mapping[str, float]] = {},
) -> int:
    """Align `rows`, write up to `tree_count` well-covered ones, and return the number written.

    `glosses_path` gets {target word: {translation word: summed alignment score}} over all rows.
    """
    forms = [pipeline.tokenize_line(row.text).forms for row in rows]
    coverages, translations = _align_rows(rows, forms, settings, priors)
    write_json(glosses_path, _sum_glosses(forms, translations))

    ranking = rank_by_coverage(coverages, [*map(len, forms)])
    best_covered = ranking[: max(tree_count, round(BEST_COVERED_FRACTION * len(rows)))]
    sentences, translations_by_id = [], {}
    for index in sorted(best_covered)[:tree_count]:  # `rows` is already in sampling order.
        row, sentence_id = rows[index], f"{language_code}-{rows[index].row_id}"
        sentence = pipeline.tokenize_line(row.text)
        sentence.comments.insert(0, f"# sent_id = {sentence_id}")
        codes = (translation.language for translation in translations[index])
        sentence.comments += [f"# text_{code} = {row.translations[code]}" for code in codes]
        sentences.append(sentence)
        translations_by_id[sentence_id] = translations[index]
    contents = _AlignmentFile(format=FORMAT_VERSION, translations=translations_by_id)
    with write_text(alignments_path) as file:
        file.write(contents.model_dump_json(indent=0))  # The reader limits the length of a line.
    return write_conllu(conllu_path, sentences)


def compute_glosses(
    rows: Sequence[ParallelRow],
    settings: ProjectionSettings,
    pipeline: Pipeline,
    priors: TranslationWeights,
) -> dict[str, dict[str, float]]:
    """Return the glosses that `write_aligned_corpus` stores, for runs without that stage."""
    forms = [pipeline.tokenize_line(row.text).forms for row in rows]
    return _sum_glosses(forms, _align_rows(rows, forms, settings, priors)[1])


def read_translations(
    conllu_path: Path, alignments_path: Path
) -> Mapping[str, Sequence[StoredTranslation]]:
    """Return the translations that `write_aligned_corpus` stored, by `sent_id`.

    A format-1 run has no `alignments_path`, so the comments in `conllu_path` are converted.
    """
    if path_exists(alignments_path):
        file_type = "alignment file"
        contents = read_versioned_json(alignments_path, _AlignmentFile, file_type, FORMAT_VERSION)
        return contents.translations
    translations = defaultdict(list)
    for sentence in read_conllu(conllu_path):
        for comment in sentence.comments:
            if comment.startswith(LINK_COMMENT_PREFIX):
                code, _, line = comment.removeprefix(LINK_COMMENT_PREFIX).partition(" =")
                tokens = _tokenize_translation(sentence.get_comment(f"text_{code}") or "", code)
                alignment = parse_alignment(line, (len(sentence.words), len(tokens)))
                translation = StoredTranslation.from_alignment(code, tokens, alignment)
                translations[sentence.get_comment("sent_id") or ""].append(translation)
    return dict(translations)


def _align_rows(
    rows: Sequence[ParallelRow],
    forms: Sequence[list[str]],
    settings: ProjectionSettings,
    priors: TranslationWeights,
) -> tuple[list[float], list[list[StoredTranslation]]]:
    """Return each row's highest coverage, and its `settings.sources` best-covered translations."""
    candidates: list[list[tuple[float, StoredTranslation]]] = [[] for _ in rows]
    for code in sorted({code for row in rows for code in row.translations}):
        pairs = {
            index: SentencePair(forms[index], _tokenize_translation(row.translations[code], code))
            for index, row in enumerate(rows)
            if code in row.translations
        }
        if has_enough_evidence([*pairs.values()], priors) or settings.encoder_aligner == "none":
            alignments = align_statistically([*pairs.values()], settings.aligner, priors)
        else:
            alignments = (np.zeros(pair.shape, np.float32) for pair in pairs.values())
        for (index, pair), alignment in zip(pairs.items(), alignments, strict=True):
            translation = StoredTranslation.from_alignment(code, pair.source, alignment)
            candidates[index].append((compute_coverage(alignment), translation))
    best = [sorted(group, reverse=True)[: settings.sources] for group in candidates]
    return [group[0][0] for group in best], [[entry[1] for entry in group] for group in best]


def _sum_glosses(
    forms: Sequence[list[str]], translations: Sequence[list[StoredTranslation]]
) -> dict[str, dict[str, float]]:
    """Return the total alignment score of each target word with each translation word."""
    scores = (np.arange(101) / 100).astype(np.float32).tolist()  # As in `build_alignment`.
    glosses: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for target_forms, group in zip(forms, translations, strict=True):
        words = [*map(normalize_form, target_forms)]
        for _, tokens, cell_indices, percentages in group:
            for cell_index, percentage in zip(cell_indices, percentages, strict=True):
                word_index, token_index = divmod(cell_index, len(tokens))
                glosses[words[word_index]][tokens[token_index]] += scores[percentage]
    return glosses


def _tokenize_translation(text: str, language_code: str) -> list[str]:
    return _get_default_pipeline(language_code).tokenize_line(text).forms


@cache
def _get_default_pipeline(language_code: str) -> Pipeline:
    return Pipeline(segmenter=AutoSegmenter(language_code))
