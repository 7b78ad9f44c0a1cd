"""An end-to-end check that augmentation improves parsing of a synthetic language.

The source language is SVO, with prepositions and prenominal adjectives. The target language has
other words, and is SOV, with postpositions and postnominal adjectives. A word is one letter.
"""

import json
import random

from support import NO_DROPOUT, build_set_options, run_udgraft
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.sentence import Row, Sentence

SOURCE_WORDS = {"NOUN": "abcde", "VERB": "fgh", "ADJ": "ijk", "ADP": "lm"}


def generate_pair(generator):
    """Return a source tree and the target tree of its translation."""

    def make_word(tag, relation, head=None):
        return Row("", generator.choice(SOURCE_WORDS[tag]), upos=tag, deprel=relation), head

    def make_phrase(relation):
        noun = make_word("NOUN", relation, verb[0])
        adjectives = [make_word("ADJ", "amod", noun[0]) for _ in range(generator.randrange(2))]
        return [make_word("ADP", "case", noun[0])] * (relation == "obl") + [*adjectives, noun]

    verb = make_word("VERB", "root")
    subject, *complements = map(make_phrase, ["nsubj", "obj", "obl"][: generator.randint(2, 3)])
    source = [*subject, verb, *(word for phrase in complements for word in phrase)]
    target = [*(word for phrase in [subject, *complements] for word in phrase[::-1]), verb]
    return build_tree(source, 0), build_tree(target, 13)


def build_tree(words, letter_offset):
    """Return a sentence from (row, head row) pairs, with each letter moved by `letter_offset`."""
    word_ids = {id(row): word_id for word_id, (row, _) in enumerate(words, 1)} | {id(None): 0}
    rows = [
        Row(
            str(word_ids[id(row)]),
            chr(ord(row.form) + letter_offset),
            upos=row.upos,
            head=word_ids[id(head)],
            deprel=row.deprel,
        )
        for row, head in words
    ]
    return Sentence(rows, [f"# text = {' '.join(row.form for row in rows)}"])


def test_student_outperforms_its_teacher_on_a_synthetic_language(tiny_recipe, tmp_path):
    generator = random.Random(0)
    pairs = {tuple(pair[0].forms): pair for pair in (generate_pair(generator) for _ in range(1500))}
    sources, targets = zip(*pairs.values(), strict=True)
    for name in ("ud/UD_English-Toy", "raw", "parallel"):
        (tmp_path / name).mkdir(parents=True)
    write_conllu(tmp_path / "ud/UD_English-Toy/en_toy-ud-train.conllu", sources[:300])
    write_conllu(tmp_path / "gold.conllu", targets[900:1000])
    for name, trees in (
        ("parallel/toy.en.txt", sources[300:700]),
        ("parallel/toy.eo.txt", targets[300:700]),
        ("raw/eo.txt", targets[700:900]),
    ):
        (tmp_path / name).write_text("".join(f"{' '.join(tree.forms)}\n" for tree in trees))

    options = build_set_options(
        training__epochs=10,
        training__encoder_rate=5e-3,
        training__batch_subwords=200,
        student__training__epochs=6,
        augment__sentences=300,
        augment__projection_weight=30,  # The random encoder is confidently wrong in the target.
        projection__encoder_aligner="none",
        text__layout="text",
        **NO_DROPOUT,
    )
    options += ["--recipe", tiny_recipe, "--data", tmp_path, "--out", tmp_path / "run", "--ranks=1"]
    result = run_udgraft("augment", "--langs=eo", "--student", *options)
    assert result.exit_code == 0, result.stderr

    def compute_las(name):
        files = tmp_path / "gold.conllu", tmp_path / f"{name}.conllu"
        run_udgraft("parse", tmp_path / "run" / name / "model", files[0], "-o", files[1])
        return json.loads(run_udgraft("eval", *files, "--json").stdout)["LAS"]["f1"]

    teacher_las, student_las = compute_las("teacher"), compute_las("student")
    assert student_las > max(teacher_las + 50, 80)
