from collections import Counter

import numpy as np
import pytest

from udgraft.augment.selection import read_translations, write_aligned_corpus
from udgraft.io.files import read_json
from udgraft.projection.aligners import align_with_hmm
from udgraft.projection.alignment import SentencePair, format_alignment, parse_alignment
from udgraft.projection.corpora import ParallelRow
from udgraft.runs.recipe import ProjectionSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.conllu import read_conllu, write_conllu

WORD_IDS = np.random.default_rng(0).integers(15, size=(40, 5))
PAIRS = [SentencePair([f"t{i}" for i in ids], [f"s{i}" for i in ids[:0:-1]]) for ids in WORD_IDS]


@pytest.fixture
def paths(tmp_path):
    """Write 8 of `PAIRS` as an aligned corpus, and return its three paths."""
    rows = [
        ParallelRow((0, b""), str(index), " ".join(target), {"fr": " ".join(source)})
        for index, (target, source) in enumerate(PAIRS)
    ]
    paths = {f"{name}_path": tmp_path / name for name in ("conllu", "alignments", "glosses")}
    settings = ProjectionSettings(encoder_aligner="none")
    assert write_aligned_corpus(rows, settings, 8, Pipeline(), "br", **paths) == 8
    return [*paths.values()]


def test_stored_alignments_and_glosses_equal_the_rounded_pharaoh_scores(paths):
    lines = [format_alignment(alignment, scores=True) for alignment in align_with_hmm(PAIRS)]
    expected = [parse_alignment(line, (5, 4)) for line in lines]
    for sentence_id, (translation,) in read_translations(*paths[:2]).items():
        index = int(sentence_id.removeprefix("br-"))
        assert translation.build_sentence().forms == PAIRS[index].source
        np.testing.assert_array_equal(translation.build_alignment(5), expected[index])
    expected_glosses = {}
    for (target, source), alignment in zip(PAIRS, expected, strict=True):
        for i, j in np.argwhere(alignment):
            expected_glosses.setdefault(target[i], Counter())[source[j]] += float(alignment[i, j])
    assert read_json(paths[2]) == expected_glosses
    assert "links_" not in paths[0].read_text("utf-8")


def test_format_1_link_comments_convert_to_the_same_translations(paths):
    expected, sentences = read_translations(*paths[:2]), [*read_conllu(paths[0])]
    for sentence in sentences:
        alignment = expected[sentence.get_comment("sent_id")][0].build_alignment(5)
        sentence.comments.append(f"# links_fr = {format_alignment(alignment, scores=True)}")
    write_conllu(paths[0], sentences)
    paths[1].unlink()
    assert read_translations(*paths[:2]) == expected


def test_an_alignment_file_larger_than_the_line_limit_is_readable(paths, monkeypatch):
    monkeypatch.setattr("udgraft.io.files.MAX_LINE_CHARACTERS", 100)
    assert paths[1].stat().st_size > 100
    assert len(read_translations(*paths[:2])) == 8
