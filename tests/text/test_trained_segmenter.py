import json
import random
import re

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from udgraft.errors import InputError
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.pipeline import Pipeline
from udgraft.text.tokenization import build_sentence, find_token_spans
from udgraft.text.trained import segmenter
from udgraft.text.trained.corrections import Example, Option, fit_weights
from udgraft.treebank.conllu import write_conllu


def train_pipeline(tmp_path, annotated_lines, raw="", **settings):
    """Return a pipeline trained on lines where | separates tokens and `du=de+le` lists words."""
    sentences = []
    for line in annotated_lines:
        tokens = [token.partition("=") for token in line.replace("|", " ").split()]
        text = " ".join("".join(t.partition("=")[0] for t in c.split("|")) for c in line.split())
        spans = find_token_spans([form for form, _, _ in tokens], text)
        sentences.append(build_sentence(text, spans, [words.split("+") for _, _, words in tokens]))
    write_conllu(tmp_path / "train.conllu", sentences)
    (tmp_path / "raw.txt").write_text(raw)
    Pipeline.train(
        PipelineSettings(segmenter="trained", **settings),
        treebanks=[tmp_path / "train.conllu"],
        raw=[tmp_path / "raw.txt"],
    ).save(tmp_path / "pipeline")
    return Pipeline.load(tmp_path / "pipeline")


def test_fitted_weights_match_scikit_learn():
    generator = np.random.default_rng(0)
    features = generator.random((200, 5)) < 0.4
    labels = generator.random(200) < 1 / (1 + np.exp(features @ [2, -1, 1, -2, 0.5]))
    examples = [
        Example([Option(), Option([*map(str, row.nonzero()[0])])], int(label))
        for row, label in zip(features, labels, strict=True)
    ]
    weights = fit_weights(examples, variance=2)
    expected = LogisticRegression(alpha=1 / 2, fit_intercept=False).fit(features, labels).coef_[0]
    assert [weights[str(i)] for i in range(5)] == pytest.approx(expected, abs=0.01)


def test_trained_boundaries_override_rules_only_where_observed(tmp_path):
    annotated_lines = [
        "Il va au=à+le bord de l'|eau|.",
        "Elle voit l'|île ;",
        "Il a l'|air du=de+le roi|.",
    ]
    pipeline = train_pipeline(tmp_path, annotated_lines * 10)
    first, second = pipeline.segment_text(["Au bord de l’étang (3,5 km) ; Il va AU port."], "prose")
    assert first.forms == ["À", "le", "bord", "de", "l’", "étang", "(", "3,5", "km", ")", ";"]
    assert second.forms == ["Il", "va", "À", "LE", "port", "."]
    assert first.rows[0].misc == "TokenRange=0:2"


def test_context_disambiguates_multiword_token(tmp_path):
    pipeline = train_pipeline(tmp_path, ["Il parle des=de+les rois|.", "Il voit des rois|."] * 5)
    assert pipeline.tokenize_line("Elle parle des chats").forms[2:] == ["de", "les", "chats"]
    assert pipeline.tokenize_line("Elle voit des chats").forms[2:] == ["des", "chats"]


def test_raw_word_counts_identify_unseen_hosts(tmp_path):
    hosts = ["buku", "rumah", "meja", "kaki", "mata", "nama"]
    annotated_lines = [f"ini {host}nya={host}+nya" for host in hosts] + [
        "dia bertanya",
        "ia punya hanya",
    ]
    raw = " ".join([*hosts, "sepeda", "bertanya", "punya", "hanya", "ditanya"] * 5)
    pipeline = train_pipeline(tmp_path, annotated_lines, raw)
    assert pipeline.tokenize_line("Sepedanya ditanya").forms == ["Sepeda", "nya", "ditanya"]


def test_analyser_splits_only_tokens_absent_from_treebank(tmp_path):
    rules = tmp_path / "mine.rules"
    rules.write_text("version 1\ntoken siya'y => siya 'y\ntoken ako'y => ako 'y\n")
    pipeline = train_pipeline(tmp_path, ["Siya'y umalis|."], analyser=str(rules))
    assert pipeline.tokenize_line("siya'y ako'y").forms[:2] == ["siya'y", "ako"]


def test_udpipe_is_selected_for_text_without_spaces(tmp_path, monkeypatch):
    pytest.importorskip("ufal.udpipe")
    monkeypatch.setattr(segmenter, "EPOCHS", 1)
    words, generator = ["kata", "lo", "miri", "sun", "pé"], random.Random(0)
    pipeline = train_pipeline(
        tmp_path, ["|".join([*generator.choices(words, k=8), "."]) for _ in range(60)]
    )
    assert pipeline.tokenize_line("sunlopékatamiri.").forms == [
        "sun",
        "lo",
        "pé",
        "kata",
        "miri",
        ".",
    ]
    unusual_text = "😀 x\u0301\u0301lo \u200b kata|\\ ́"
    assert "".join(pipeline.tokenize_line(unusual_text).forms) == re.sub(
        "[ \u200b]", "", unusual_text
    )
    (tmp_path / "pipeline/tokenizer.udpipe").write_bytes(b"")
    with pytest.raises(InputError, match="corrupt"):
        Pipeline.load(tmp_path / "pipeline").tokenize_line("lo")


def test_corrupt_or_newer_pipeline_is_rejected(tmp_path):
    train_pipeline(tmp_path, ["Il va|."])
    (tmp_path / "pipeline/trained.json").write_text("[]")
    with pytest.raises(InputError, match="corrupt"):
        Pipeline.load(tmp_path / "pipeline")
    (tmp_path / "pipeline/pipeline.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer udgraft"):
        Pipeline.load(tmp_path / "pipeline")
