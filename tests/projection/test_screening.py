import logging
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from udgraft.projection import corpora, screening
from udgraft.projection.corpora import find_parallel_corpora, sample_parallel_rows
from udgraft.projection.screening import DROP_REASONS, Defect, find_runs
from udgraft.runs.recipe import TextSettings
from udgraft.text.filtering import LeakFilter, SentenceFilter
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.languages import resolve_language

LINE_COUNT = 600
# Each script's first code point, letter count, word length and word separator.
SCRIPTS = {"latin": (0x61, 26, 5, " "), "thai": (0xE01, 40, 4, ""), "han": (0x4E00, 900, 2, "")}


@cache
def generate_text(language_seed, script="latin", content_seed=0):
    """Return lines of Zipf-distributed words. Texts with one `content_seed` are translations."""
    first_letter, letter_count, word_length, separator = SCRIPTS[script]
    spelling, content = np.random.default_rng(language_seed), np.random.default_rng(content_seed)
    letters = first_letter + spelling.integers(letter_count, size=(2000, word_length))
    words = ["".join(map(chr, word)) for word in letters]
    weights = 1 / np.arange(1, 2001)
    lines = []
    for length in content.integers(5, 25, LINE_COUNT):
        word_ids = content.choice(2000, length, p=weights / weights.sum())
        word_ids = np.append(word_ids, spelling.integers(2000, size=spelling.integers(4)))
        lines.append(separator.join(words[i] for i in spelling.permutation(word_ids)))
    return lines


def screen_texts(*texts, reference=()):
    return screening.find_defects(zip(*texts, strict=True), len(texts[0]), reference)


def replace_lines(lines, replacement, start, stop):
    return [*lines[:start], *replacement[start:stop], *lines[stop:]]


def shift_lines(lines, start, stop, offset):
    run = lines[start:stop]
    return [*lines[:start], *run[offset:], *run[:offset], *lines[stop:]]


def assert_single_run(defects, defect, start, stop):
    assert (defects[start:stop] == defect).mean() > 0.95
    (run,) = find_runs(defects, defect)
    assert (run.start, run.stop) == pytest.approx((start, stop), abs=8)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    ("start", "stop", "offset"),
    [(300, 600, 1), (0, 600, -1), (100, 130, -3), (200, 400, 7), (250, 600, 90)],
)
def test_shifted_run_is_found_in_its_source_only(script, start, stop, offset):
    shifted = shift_lines(generate_text(2), start, stop, offset)
    defects = screen_texts(generate_text(1, script), shifted, generate_text(3))
    assert_single_run(defects[0], Defect.SHIFTED, start, stop)
    assert not defects[1].any()


def test_shifted_run_is_found_across_chunks(monkeypatch):
    monkeypatch.setattr(screening, "MAX_CHUNK_LINES", 299)
    (defects,) = screen_texts(generate_text(1), shift_lines(generate_text(2), 150, 600, 1))
    assert_single_run(defects, Defect.SHIFTED, 150, 600)


@pytest.mark.parametrize("script", SCRIPTS)
def test_identical_and_nearly_identical_sides_are_found(script):
    source, target = generate_text(2, script), [*generate_text(1, script)]
    index = max(range(100, LINE_COUNT), key=lambda index: len(source[index]))
    target[10], target[index] = source[10].upper() + "!", source[index][:-2]
    (defects,) = screen_texts(target, source)
    assert np.flatnonzero(defects).tolist() == [10, index]
    assert (defects[[10, index]] == Defect.IDENTICAL).all()


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (50, 51), (300, 600)])
def test_swapped_lines_are_found(start, stop):
    target, source = generate_text(1), generate_text(2)
    sides = replace_lines(target, source, start, stop), replace_lines(source, target, start, stop)
    assert_single_run(screen_texts(*sides)[0], Defect.TARGET_LANGUAGE, start, stop)


def test_untranslated_target_lines_are_dropped_for_every_source():
    target = replace_lines(generate_text(1), generate_text(2), 200, 210)
    defects = screen_texts(target, generate_text(2), generate_text(3))
    assert_single_run(defects[0], Defect.IDENTICAL, 200, 210)
    assert_single_run(defects[1], Defect.TARGET_LANGUAGE, 200, 210)


def test_run_in_a_third_language_is_found_on_either_side():
    mixed = replace_lines(generate_text(1), generate_text(3), 200, 260)
    assert_single_run(screen_texts(mixed, generate_text(2))[0], Defect.TARGET_LANGUAGE, 200, 260)
    assert_single_run(screen_texts(generate_text(2), mixed)[0], Defect.SOURCE_LANGUAGE, 200, 260)


def test_reference_identifies_a_whole_file_in_the_wrong_language():
    reference = generate_text(1, content_seed=1)
    assert not screen_texts(generate_text(1), generate_text(2), reference=reference).any()
    for language_seeds in ((2, 1), (3, 2)):
        defects = screen_texts(*map(generate_text, language_seeds), reference=reference)
        assert (defects == Defect.TARGET_LANGUAGE).all()


def sample_rows(data_directory, texts, max_count):
    """Write `texts` by path, and return the sampled Breton rows and the drop counts."""
    for name, lines in ({"raw/br.txt": generate_text(1, content_seed=9)} | texts).items():
        (data_directory / name).parent.mkdir(exist_ok=True)
        (data_directory / name).write_text("\n".join(lines))
    sentence_filter = SentenceFilter(TextSettings(), LeakFilter.from_files([]), 0, Pipeline())
    corpus_list = find_parallel_corpora(data_directory, resolve_language("br"), set())
    rows = sample_parallel_rows(corpus_list, sentence_filter, max_count)
    return rows, sentence_filter.drop_counts


def test_sampling_excludes_counts_and_reports_a_shifted_run(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("udgraft"), "handlers", [caplog.handler])
    texts = {
        "parallel/a.br.txt": generate_text(1),
        "parallel/a.fr.txt": shift_lines(generate_text(2), 300, 600, 1),
    }
    rows, drop_counts = sample_rows(tmp_path, texts, 100)
    assert len(rows) == 100
    translations = dict(zip(generate_text(1), generate_text(2), strict=True))
    assert all(row.translations == {"fr": translations[row.text]} for row in rows)
    assert drop_counts == {DROP_REASONS[Defect.SHIFTED]: 300}
    assert "a.fr.txt, line 301: skipped 300 pairs with a.br.txt; lines 301-600" in caplog.text


def test_sampling_takes_preferred_corpora_first(tmp_path, monkeypatch):
    texts = {
        f"parallel/{name}.{code}.txt": generate_text(language_seed, content_seed=content_seed)[:50]
        for content_seed, name in enumerate("ab")
        for code, language_seed in (("br", 1), ("fr", 2))
    }
    assert {row.row_id[0] for row in sample_rows(tmp_path, texts, 20)[0]} == {"a", "b"}
    monkeypatch.setattr(
        corpora,
        "read_source_ranks",
        lambda path: SimpleNamespace(get_rank=lambda _: int(path.name.startswith("a"))),
    )
    assert [row.row_id[0] for row in sample_rows(tmp_path, texts, 60)[0]] == ["b"] * 50 + ["a"] * 10
