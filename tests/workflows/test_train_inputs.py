"""Training inputs other than treebanks: tagged text, static vectors and morphed sentences."""

import json
import unicodedata
from collections import Counter

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds

from support import assert_input_error, build_set_options, make_sentence, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.errors import InputError
from udgraft.parser.metadata import read_model_metadata
from udgraft.parser.tokenization import WordVectors
from udgraft.treebank.conllu import read_conllu, write_conllu

ENGLISH, FRENCH = (next(SAMPLE_DATA.glob(f"ud/*/{code}_*-train.conllu")) for code in ("en", "fr"))
LONG_SCHEDULE = {"training__epochs": 12, "training__keep": "last"}


@pytest.fixture
def train_model(tiny_recipe, tmp_path):
    def run_training(*arguments, out="run", **values):
        options = ["--recipe", tiny_recipe, "--out", tmp_path / out, *build_set_options(**values)]
        result = run_udgraft("train", *arguments, *options)
        assert result.exit_code == 0, result.stderr
        return tmp_path / out / "model"

    return run_training


@pytest.fixture
def french_tags(tmp_path):
    sentences = [*read_conllu(FRENCH)]
    for word in (word for sentence in sentences for word in sentence.words):
        word.head, word.deprel, word.lemma, word.feats = None, "_", "_", "_"
    write_conllu(tmp_path / "tags.conllu", sentences)
    return tmp_path / "tags.conllu"


def parse_words(model, source):
    output = model.parent / "parsed.conllu"
    assert run_udgraft("parse", model, source, "-o", output).exit_code == 0
    return [word for sentence in read_conllu(output) for word in sentence.words]


def compute_tag_accuracy(model, gold):
    words = [word for sentence in read_conllu(gold) for word in sentence.words]
    return np.mean([a.upos == b.upos for a, b in zip(words, parse_words(model, gold), strict=True)])


def test_tags_only_model_predicts_no_heads(train_model, french_tags, tmp_path):
    model = train_model(
        "--train", french_tags, "--dev", french_tags, data__tags_only="true", **LONG_SCHEDULE
    )
    assert compute_tag_accuracy(model, french_tags) > 0.5
    assert {word.head for word in parse_words(model, french_tags)} == {None}
    last_metrics = json.loads((model.parent / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_metrics.keys() == {"step", "epoch", "UPOS"}
    assert last_metrics["UPOS"] == pytest.approx(100 * compute_tag_accuracy(model, french_tags))
    options = ["--langs", "br", "--ranks", 1, "--teacher", model, "--out", tmp_path / "augmented"]
    assert_input_error(run_udgraft("augment", *options), "only tags")


def test_init_converts_between_parser_and_tagger(train_model, tiny_model, french_tags):
    tagger = train_model("--train", FRENCH, "--init", tiny_model, data__tags_only="true")
    assert read_model_metadata(tagger).labels["deprel"] == []
    parser = train_model("--train", FRENCH, "--init", tagger, out="parser")
    assert None not in {word.head for word in parse_words(parser, french_tags)}


def test_tagged_data_improves_tagging_in_its_language(train_model, french_tags):
    english_model = train_model("--train", ENGLISH, **LONG_SCHEDULE)
    bilingual_model = train_model("--train", ENGLISH, french_tags, out="helped", **LONG_SCHEDULE)
    assert (
        compute_tag_accuracy(bilingual_model, FRENCH)
        > compute_tag_accuracy(english_model, FRENCH) + 0.1
    )
    assert None not in {word.head for word in parse_words(bilingual_model, french_tags)}


def test_morphed_sentences_are_added_to_training_set(train_model, tmp_path):
    options = ["--orders", "VSO,VOS", "-o", tmp_path / "morphed.conllu"]
    assert run_udgraft("treebank", "morph", ENGLISH, *options).exit_code == 0
    morph_count = sum(
        bool(s.get_comment("synthetic")) for s in read_conllu(tmp_path / "morphed.conllu")
    )
    (source,) = read_model_metadata(
        train_model("--train", ENGLISH, morph__orders="['VSO', 'VOS']")
    ).sources
    assert morph_count
    assert source.sentences == 45 + morph_count


def write_vectors(path, words, table):
    lines = (
        f"{word} {' '.join(f'{x:.4f}' for x in row)} \n"
        for word, row in zip(words, table, strict=True)
    )
    path.write_text(f"{len(words)} {table.shape[1]}\n{''.join(lines)}")
    return path


def test_vectors_generalise_tags_to_unseen_words(train_model, tmp_path):
    generator = np.random.default_rng(0)
    words = [*{"".join(generator.choice([*"abcdefgh"], 4)): 0 for _ in range(400)}]
    table = generator.normal(size=(len(words), 4))
    for name, rows in {"seen": range(300), "unseen": range(300, len(words))}.items():
        sentences = [make_sentence(words[row], [0]) for row in rows]
        for row, sentence in zip(rows, sentences, strict=True):
            sentence.rows[0].upos = "NOUN" if table[row, 0] > 0 else "VERB"
            sentence.rows[0].deprel = "root"
        write_conllu(tmp_path / f"{name}.conllu", sentences)
    vectors = write_vectors(tmp_path / "words.vec", words, table)

    options = ["--train", tmp_path / "seen.conllu"]
    baseline = train_model(*options, **LONG_SCHEDULE)
    vector_model = train_model(
        *options, "--init", baseline, out="with-vectors", data__vectors=vectors, **LONG_SCHEDULE
    )
    vectors.unlink()  # The model stores the vectors, and --init inherits them.
    continued = train_model(*options, "--init", vector_model, out="later")
    assert compute_tag_accuracy(baseline, tmp_path / "unseen.conllu") < 0.7
    assert compute_tag_accuracy(vector_model, tmp_path / "unseen.conllu") > 0.85
    assert compute_tag_accuracy(continued, tmp_path / "unseen.conllu") > 0.85


def train_vectors(path, text, size=5000, dimensions=32):
    """Write the truncated SVD of the PPMI matrix of each word's left and right neighbours."""
    tokens = text.lower().split()
    words = [word for word, _ in Counter(tokens).most_common(size)]
    row_by_word = {word: row for row, word in enumerate(words)}
    rows = np.array([row_by_word.get(token, size) for token in tokens])
    pairs = np.r_[rows[1:], rows[:-1]], np.r_[rows[:-1], rows[1:] + size + 1]
    counts = coo_array((np.ones(len(pairs[0])), pairs))
    counts.sum_duplicates()
    expected = counts.sum(axis=1)[counts.row] * counts.sum(axis=0)[counts.col] / counts.sum()
    counts.data = np.log(counts.data / expected).clip(min=0)
    table = svds(counts, dimensions, v0=np.ones(min(counts.shape)))[0][:size]
    return write_vectors(path, words, table / np.linalg.norm(table, axis=1, keepdims=True))


def test_vectors_improve_tagging_on_real_treebank(train_model, real_data, tmp_path):
    vectors = train_vectors(tmp_path / "hu.vec", (real_data / "raw/hu.txt").read_text())
    gold, dev = (next(real_data.glob(f"ud/UD_Hungarian*/*-{p}.conllu")) for p in ("train", "dev"))
    for path in (gold, dev):
        write_conllu(tmp_path / path.name, [*read_conllu(path)][:150])
    gold, dev = tmp_path / gold.name, tmp_path / dev.name
    baseline = train_model("--train", gold, training__epochs=4)
    vector_model = train_model(
        "--train", gold, out="with-vectors", data__vectors=vectors, training__epochs=4
    )
    assert compute_tag_accuracy(vector_model, dev) > compute_tag_accuracy(baseline, dev) + 0.03


def test_vector_file_is_invariant_to_bom_normalisation_and_line_endings(tmp_path):
    text = "3 2\nCafé 1 2\ncafé 3 4\nno\u00a0break -1e-1 0\n"
    (tmp_path / "clean.vec").write_text(text)
    saved = "\ufeff" + unicodedata.normalize("NFD", text).replace("\n", " \r\n\r\n")
    (tmp_path / "saved.vec").write_bytes(saved.encode())
    clean, other = (
        WordVectors.read_fasttext(tmp_path / f"{n}.vec", None) for n in ("clean", "saved")
    )
    assert clean.has_same_table(other)
    forms = ["Café", "café", "CAFE\u0301", "no\u00a0break", "tea"]
    for vectors in (clean, other):
        assert vectors.get_row_indices(forms).tolist() == [1, 2, 2, 3, 0]
    truncated = WordVectors.read_fasttext(tmp_path / "clean.vec", 1)
    assert truncated.get_row_indices(forms).tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the first line must give"),
        ("word 1 2\n", "line 1: the first line must give"),
        ("2 2\na 1 2\nb 1\n", "line 3: expected a word and 2 numbers"),
        ("1 2\na 1 nan\n", "line 2: expected a word"),
        ("1 2\na 1,5 2\n", "line 2: expected a word"),
        ("3 2\na 1 2\n", "ends after 1 of its 3 words"),
    ],
)
def test_invalid_vector_file_is_rejected(tmp_path, text, message):
    (tmp_path / "bad.vec").write_text(text)
    with pytest.raises(InputError, match=message):
        WordVectors.read_fasttext(tmp_path / "bad.vec", None)
