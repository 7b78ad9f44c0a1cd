import json
import random
import re
import unicodedata
from collections import Counter

import networkx as nx
import pytest
from sklearn.metrics import precision_recall_fscore_support

from support import INPUTS, assert_input_error, make_sentence, run_udgraft
from udgraft.evaluation.counts import sentence_counts
from udgraft.evaluation.scores import METRICS, score
from udgraft.report import errors
from udgraft.treebank.conllu import read_conllu, write_conllu

GOLD = INPUTS / "multiword_tokens.conllu"
# UAS, and LAS with subtypes, from Table 4 of Sriwirote et al.; then LAS without them.
PUBLISHED = {
    "tud-graph-wangchan-gold_pos.pt": (86.33, 79.64, 79.64),
    "tud-graph-phayathai-agnostic_pos.pt": (86.40, 76.56, 76.56),
    "tud-transition-standard-phayathai-augmented-gold_pos.pt": (90.04, 83.74, 83.74),
    "tud-transition-eager-phayathai-augmented-auto_pos.pt": (87.00, 77.68, 77.68),
    "tud-stanza-phayathai-gold_pos": (90.90, 84.54, 84.54),
    "thai_pud-transition-standard-wangchan-gold_pos.pt": (88.14, 80.39, 80.90),
    "thai_pud-graph-phayathai-augmented-gold_pos.pt": (89.80, 84.91, 85.14),
    "thai_pud-stanza-phayathai-gold_pos": (92.02, 87.22, 87.36),
}


def run_errors_json(*arguments, stdin=None):
    return json.loads(run_udgraft("errors", "--json", *arguments, stdin=stdin).stdout)


def get_column(rows, name, system=0):
    return {" ".join(row["label"]): row["systems"][system][name] for row in rows}


@pytest.fixture
def random_parses(tmp_path):
    """Return the paths, sentences and word pairs of random gold trees and arbitrary heads."""
    rng, gold, system = random.Random(0), [], []
    for _ in range(80):
        size = rng.randint(1, 14)
        order = rng.sample(range(1, size + 1), size)
        heads = {word: rng.choice(order[:i][-2:] or [0]) for i, word in enumerate(order)}
        text = " ".join(rng.choice(["é", "b", "c"]) for _ in order)
        gold.append(make_sentence(text, [heads[word] for word in sorted(order)]))
        system.append(gold[-1].copy())
        for word in gold[-1].words + system[-1].words:
            word.upos = rng.choice(["NOUN", "VERB", "ADP"])
            word.deprel = rng.choice(["obj", "nmod", "nmod:poss"])
        for word in system[-1].words:
            if rng.random() < 0.5:
                word.head = rng.choice([-1, None, *range(size + 3)])
    write_conllu(tmp_path / "gold.conllu", gold)
    write_conllu(tmp_path / "system.conllu", system)
    words = [[word for sentence in side for word in sentence.words] for side in (gold, system)]
    pairs = list(zip(*words, strict=True))
    return (tmp_path / "gold.conllu", tmp_path / "system.conllu"), gold, system, pairs


@pytest.mark.parametrize("name", PUBLISHED)
def test_thai_scores_match_published_values(real_data, name):
    gold = "tud-gold-test.conllu" if name.startswith("tud") else "pud-split/test.conllu"
    files = real_data / "thai" / gold, real_data / f"thai/predictions/{name}.conllu"
    report = run_errors_json(*files)["systems"][0]
    metrics = "UAS", "LAS with subtypes", "LAS"
    assert tuple(round(report[metric]["f1"], 2) for metric in metrics) == PUBLISHED[name]
    report = json.loads(run_udgraft("eval", *files, "--json", "--lenient", "--subtypes").stdout)
    assert (round(report["UAS"]["f1"], 2), round(report["LAS"]["f1"], 2)) == PUBLISHED[name][:2]


def test_lenient_scoring_counts_each_word_and_is_opt_in(random_parses):
    files, _, _, pairs = random_parses
    assert_input_error(run_udgraft("eval", *files), "system.conllu")
    gold, system = (list(read_conllu(file, lenient=True)) for file in files)
    scores = score(gold, system, lenient=True, subtypes=True)
    assert scores["UAS"].correct == sum(a.head == b.head for a, b in pairs)
    assert scores["LAS"].correct == sum((a.head, a.deprel) == (b.head, b.deprel) for a, b in pairs)
    counts = sentence_counts(gold, system, lenient=True, subtypes=True).sum(axis=0)
    assert counts[:, 0].tolist() == [scores[metric].correct for metric in METRICS]
    assert_input_error(
        run_udgraft("eval", "--lenient", *[INPUTS / "several_roots.conllu"] * 2), "roots"
    )


def test_label_metrics_match_scikit_learn_and_direct_counts(random_parses):
    files, _, _, pairs = random_parses
    report = run_errors_json(*files)
    tags = [[word.upos for word in side] for side in zip(*pairs, strict=True)]
    labels = [row["label"][0] for row in report["tags"]]
    expected = precision_recall_fscore_support(*tags, labels=labels, average=None)
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert list(get_column(report["tags"], name).values()) == pytest.approx(100 * values)
    correct_heads = [(a, b) for a, b in pairs if a.head == b.head]
    assert get_column(report["gold_relations"], "head") == Counter(
        a.deprel for a, _ in correct_heads
    )
    correct_arcs = Counter(a.deprel for a, b in correct_heads if a.deprel == b.deprel)
    assert get_column(report["relations"], "correct") == correct_arcs
    pair_counts = Counter(f"{a.deprel} {b.deprel}" for a, b in pairs)
    for pair, count in get_column(report["relation_confusions"], "first").items():
        assert count == pair_counts[pair]
    adjacent_count = sum(abs(a.head - int(a.id)) == 1 for a, _ in correct_heads if a.head)
    assert get_column(report["arc_lengths"], "head")["1"] == adjacent_count
    without_subtypes = run_errors_json(*files, "--ignore-subtypes")["relation_confusions"]
    assert [row["label"] for row in without_subtypes] == [["nmod", "obj"]]


def test_head_paths_match_networkx(random_parses):
    files, gold, system, _ = random_parses
    expected = Counter()
    for tree, parsed in zip(gold, system, strict=True):
        graph = nx.DiGraph((int(word.id), word.head) for word in tree.words)
        for gold_head, predicted_head in (
            (a.head, b.head) for a, b in zip(tree.words, parsed.words, strict=True)
        ):
            if gold_head == predicted_head:
                continue
            if predicted_head not in graph:
                link = "(no head)"
            elif 0 in (gold_head, predicted_head):
                link = "(one is the root)"
            else:
                link = "(different branches)"
                for endpoints in ((gold_head, predicted_head), (predicted_head, gold_head)):
                    for path in nx.all_simple_paths(graph, *endpoints):
                        steps = [tree.words[word_id - 1].deprel for word_id in path[:-1]]
                        link = "(over 4 relations)" if steps[4:] else " ".join(steps)
            expected[link] += 1
    assert get_column(run_errors_json(*files)["head_links"], "errors") == expected


def test_each_category_with_errors_has_matching_examples(random_parses):
    files = random_parses[0]
    report = run_errors_json(files[0], *files)
    lines = files[0].read_text().splitlines()
    for row in (row for section in errors.SECTIONS for row in report[section.name]):
        assert bool(row["examples"]) == bool(row["systems"][1]["errors"])
        assert row["systems"][0]["errors"] == 0
    for row in report["tag_confusions"]:
        for example in row["examples"]:
            assert sorted(example[side]["upos"] for side in ("gold", "parsed")) == row["label"]
            assert lines[example["gold"]["line"] - 1].split("\t")[3] == example["gold"]["upos"]


def test_bom_crlf_and_nfd_do_not_change_counts(random_parses):
    gold, system = random_parses[0]
    denormalized = "\ufeff" + unicodedata.normalize("NFD", system.read_text()).replace("\n", "\r\n")
    expected, report = (
        run_errors_json(gold, "-", "--examples=0", stdin=s)
        for s in (system.read_text(), denormalized)
    )
    assert report == expected


def test_different_token_and_sentence_boundaries_are_aligned(tmp_path):
    gold = [make_sentence("ab c d", [2, 0, 2]), make_sentence("e f", [0, 1])]
    write_conllu(tmp_path / "gold.conllu", gold)
    write_conllu(tmp_path / "system.conllu", [make_sentence("a b c d e f", [3, 3, 0, 1, 3, 5])])
    files = tmp_path / "gold.conllu", tmp_path / "system.conllu"
    report = run_errors_json(*files)
    assert get_column(report["faults"], "errors") == {
        "system word that gold lacks": 2,
        "gold word that the system lacks": 1,
    }
    links = {"(a head that gold lacks)": 1, "(one is the root)": 1}
    assert get_column(report["head_links"], "errors") == links
    assert sum(get_column(report["gold_relations"], "head").values()) == 2
    assert "[ab] c d" in run_udgraft("errors", *files, "--examples", 1).stdout
    run_udgraft("errors", *files, "-o", tmp_path / "page.html")
    assert "<mark>ab</mark>" in (tmp_path / "page.html").read_text()


def test_category_counts_sum_to_official_scores(real_data):
    directory = real_data / "format-cases/eval"
    files = directory / "cs_pud-gold.conllu", next(directory.glob("*udpipe*.conllu"))
    report, scores = run_errors_json(*files, "--ignore-subtypes"), score(*map(read_conllu, files))
    for section, metric in (("tags", "UPOS"), ("relations", "LAS"), ("arc_lengths", "UAS")):
        for count in ("correct", "gold", "system"):
            assert sum(get_column(report[section], count).values()) == getattr(
                scores[metric], count
            )


def test_html_size_is_bounded_and_forms_are_escaped(random_parses, tmp_path, monkeypatch):
    files, page = random_parses[0], tmp_path / "errors.html"
    for file in files:
        text = file.read_text().replace("\tb\t", "\t<script>\x1b[2J\t")
        file.write_text(text.replace("ADP", "[/red]<script>"))
    monkeypatch.setattr(errors, "MAX_PAGE_DIAGRAM_WORDS", 60)
    assert run_udgraft("errors", *files, "--examples", 20, "-o", page).exit_code == 0
    html = page.read_text()
    assert not re.search("<script|\x1b|https?:", html)
    assert 100 < html.count('<text class="form"') <= 2 * 60
    text = run_udgraft("errors", *files, "--examples", 2).stdout
    assert "[/red]<script>" in text
    assert "\x1b" not in text


def test_invalid_inputs_are_rejected(tmp_path):
    empty = INPUTS / "empty.txt"
    assert_input_error(run_udgraft("errors", empty, empty), "no sentences")
    assert_input_error(
        run_udgraft("errors", GOLD, INPUTS / "empty_nodes.conllu"), "the text differs"
    )
    assert_input_error(
        run_udgraft("errors", INPUTS / "several_roots.conllu", GOLD), "several_roots"
    )
    copy = tmp_path / "parsed.txt"
    copy.write_text(GOLD.read_text())
    assert_input_error(run_udgraft("errors", GOLD, copy, "-o", copy), "is also an input")
    assert run_udgraft("errors", GOLD, GOLD, "--json", "-o", tmp_path / "x.html").exit_code == 2


@pytest.mark.parametrize("name", ["errors.txt", "errors.json", "errors.html"])
def test_modified_output_requires_overwrite(tmp_path, name):
    output = tmp_path / name
    arguments = "errors", GOLD, GOLD, "-o", output
    assert [run_udgraft(*arguments).exit_code for _ in range(2)] == [0, 0]
    output.write_text("notes")
    assert_input_error(run_udgraft(*arguments), name, "--overwrite")
    assert output.read_text() == "notes"
    assert run_udgraft(*arguments, "--overwrite").exit_code == 0
    assert "UPOS" in output.read_text("utf-8")
