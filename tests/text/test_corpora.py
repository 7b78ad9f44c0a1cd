import gzip
import textwrap
import unicodedata
from types import SimpleNamespace

import pytest

from support import make_sentence
from udgraft.errors import InputError
from udgraft.io.manifest import SourceRanks
from udgraft.runs.recipe import TextSettings
from udgraft.text import corpora, filtering
from udgraft.text.corpora import find_raw_text, sample_raw_text
from udgraft.text.filtering import LeakFilter, SentenceFilter
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import resolve_language

HELD_OUT = [
    make_sentence("Ọjọ́ dára ."),
    make_sentence("İyi kız geldi"),
    make_sentence("one two d' ar five six seven eight nine ten"),
]
LINES = [f"Sentence número {number} is here." for number in range(200)]


def sample_file(
    path, lines=None, tree_count=20, seed=1, fit_sentences="all", held_out=HELD_OUT, **settings
):
    if lines is not None:
        path.write_text("\n".join(lines), encoding="utf-8")
    sentence_filter = SentenceFilter(
        TextSettings(**settings), LeakFilter(held_out), seed, Pipeline()
    )
    corpus = sample_raw_text([path], sentence_filter, tree_count, fit_sentences)
    return SimpleNamespace(
        **vars(corpus),
        sentence_count=sentence_filter.sentence_count,
        drop_counts=sentence_filter.drop_counts,
    )


def get_texts(sentences):
    return [sentence.get_comment("text") for sentence in sentences]


def test_drops_are_counted_by_reason(tmp_path):
    unusable_lines = [
        "",
        "Ọjọ́ dára!",
        LINES[0].upper(),
        "Hi.",
        "word " * 51,
        "a \ufffd b c",
        "- - -",
    ]
    sample = sample_file(tmp_path / "raw.txt", LINES + unusable_lines)
    assert sample.sentence_count == 206
    assert sample.drop_counts == {
        filtering.LEAK: 1,
        filtering.DUPLICATE: 1,
        filtering.TOO_SHORT: 2,
        filtering.TOO_LONG: 1,
        filtering.CORRUPT: 1,
    }
    assert sorted(get_texts(sample.unlabelled_sentences + sample.em_sentences)) == sorted(LINES)


@pytest.mark.parametrize("width", [10_000, 60], ids=["paragraphs", "wrapped"])
def test_running_text_gives_the_same_sample_as_single_lines(tmp_path, width):
    lines = [*LINES, "Ọjọ́ dára!", "It holds a \0 here.", "It holds a \ufffd here."]
    paragraphs = (" ".join(lines[start : start + 20]) for start in range(0, len(lines), 20))
    running = "\n\n".join(textwrap.fill(paragraph, width) for paragraph in paragraphs)
    windows_text = "\ufeff" + unicodedata.normalize("NFD", running).replace("\n", "\r\n")
    assert sample_file(tmp_path / "raw.txt", [windows_text]) == sample_file(
        tmp_path / "lines.txt", lines
    )


@pytest.mark.parametrize("is_last", [False, True])
def test_held_out_sentence_split_by_the_segmenter_is_dropped(tmp_path, is_last):
    test_text = "The otter saw it. It was very good."
    lines = [*LINES[:100], test_text, *LINES[100 : 100 if is_last else None]]
    sample = sample_file(
        tmp_path / "raw.txt",
        [" ".join(lines)],
        held_out=[make_sentence(test_text)],
        layout="paragraphs",
    )
    assert sample.drop_counts == {filtering.LEAK: 2}
    assert {*get_texts(sample.unlabelled_sentences + sample.em_sentences)} == {*lines} - {test_text}


def test_text_layout_uses_line_numbers_as_ids(tmp_path):
    lines = ["", "It has one. It has two.", *LINES]
    sample = sample_file(tmp_path / "raw.txt", lines)
    for sentence in sample.unlabelled_sentences + sample.em_sentences:
        assert sentence.get_comment("text") == lines[int(sentence.get_comment("sent_id")) - 1]
    assert sample.sentence_count == 201


def test_ambiguous_layout_change_warns_and_can_be_overridden(tmp_path, caplog):
    pairs = [f"Here is pair {number}. There goes pair {number}." for number in range(200)]
    assert sample_file(tmp_path / "pairs.txt", pairs, layout="text").sentence_count == 200
    assert sample_file(tmp_path / "mixed.txt", LINES * 2 + pairs).sentence_count == 600
    assert "here resembles text.layout=paragraphs" in caplog.text
    assert sample_file(tmp_path / "mixed.txt", layout="paragraphs").sentence_count == 800


def test_samples_are_seeded_and_nested(tmp_path):
    path = tmp_path / "raw.txt"
    few, many = (
        sample_file(path, LINES, tree_count=5, fit_sentences=10),
        sample_file(path, fit_sentences=10),
    )
    assert few.unlabelled_sentences == many.unlabelled_sentences[:5]
    assert few.em_sentences == many.em_sentences == sample_file(path).em_sentences[:10]
    assert sample_file(path, seed=2).unlabelled_sentences != many.unlabelled_sentences


@pytest.mark.parametrize("separator", ["\n", "\n\n"], ids=["text", "prose"])
def test_samples_take_better_ranked_corpora_first(tmp_path, monkeypatch, separator):
    step = len(separator)
    ranks = SourceRanks((10 * step, 40 * step), (1, 2, 3))
    monkeypatch.setattr(corpora, "read_source_ranks", lambda path: ranks)
    layout = "text" if step == 1 else "prose"
    sample = sample_file(
        tmp_path / "raw.txt", [separator.join(LINES)], fit_sentences=20, layout=layout
    )
    assert {*get_texts(sample.unlabelled_sentences[:10])} == {*LINES[:10]}
    assert {*get_texts(sample.unlabelled_sentences + sample.em_sentences)} == {*LINES[:40]}


def test_layout_is_detected_separately_for_each_region(tmp_path):
    unpunctuated = [f"otter number {number} swims" for number in range(60)]
    wrapped = textwrap.wrap(" ".join(LINES), 50)
    sample = sample_file(tmp_path / "raw.txt", [*wrapped, *unpunctuated])
    texts = get_texts(sample.unlabelled_sentences + sample.em_sentences)
    assert sorted(texts) == sorted(LINES + unpunctuated)


def test_small_corpus_reserves_a_tenth_for_em(tmp_path):
    sample = sample_file(tmp_path / "raw.txt", LINES, tree_count=1000)
    assert (len(sample.unlabelled_sentences), len(sample.em_sentences)) == (180, 20)


def test_bom_crlf_nfd_and_gzip_do_not_change_the_sample(tmp_path):
    windows_text = "\ufeff" + unicodedata.normalize("NFD", " \r\n".join(LINES)) + "\r\n\r\n"
    (tmp_path / "raw.txt.gz").write_bytes(gzip.compress(windows_text.encode()))
    assert sample_file(tmp_path / "raw.txt.gz") == sample_file(tmp_path / "raw.txt", LINES)


def test_unusable_text_is_rejected_with_drop_reasons(tmp_path):
    with pytest.raises(InputError, match="among 2; 2 are too short"):
        sample_file(tmp_path / "raw.txt", ["a", "b"])


def test_raw_text_is_found_by_language_alias(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "BRE.txt.xz").touch()
    assert find_raw_text(tmp_path, resolve_language("br")).name == "BRE.txt.xz"
    (tmp_path / "raw" / "breton.txt").touch()
    with pytest.raises(InputError, match="concatenate them"):
        find_raw_text(tmp_path, resolve_language("br"))


def test_known_breton_leaks_are_dropped(real_data):
    files = Catalogue(real_data / "ud").get_held_out_files(resolve_language("br"))
    held_out = [sentence for path in files for sentence in read_conllu(path)]
    raw = real_data / "raw" / "br.txt"
    sample = sample_file(raw, tree_count=1000, held_out=held_out)

    def get_letters(sentence):
        return "".join(filter(str.isalnum, sentence.get_comment("text").casefold()))

    assert sample.drop_counts[filtering.LEAK] >= 535
    assert not {*map(get_letters, held_out)} & {
        *map(get_letters, sample.unlabelled_sentences + sample.em_sentences)
    }
