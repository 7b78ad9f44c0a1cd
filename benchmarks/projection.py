"""Measure the accuracy and confidence calibration of projected trees, on the parallel PUD
treebanks of languages that the teacher was not trained on.

The aligner is trained on all 1,000 sentences, and every fourth is scored. Ciphered Polish simulates
a language that the encoder was not trained on.

    python benchmarks/projection.py TEACHER DATA
"""

import string
import sys
from dataclasses import replace
from pathlib import Path

from udgraft.augment.methods import decode_trees
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.evaluation.scores import score
from udgraft.projection import aligners, simalign
from udgraft.projection.aligners import MIN_HARD_LINK_SCORE, combine_alignments
from udgraft.projection.alignment import SentencePair
from udgraft.projection.copying import copy_tree
from udgraft.projection.votes import DelexicalizedLabeller, Translation, VotingProjector
from udgraft.runs.recipe import AugmentSettings
from udgraft.treebank.annotation import ConfidenceStatistics
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.parse import load_predictor

TARGETS, SOURCES = ("pl", "ar", "th", "pl, ciphered"), ("en", "id", "it")
SCORED = slice(None, None, 4)
CIPHER = str.maketrans(string.ascii_lowercase, string.ascii_lowercase[::-1])


def read_pud(data_directory, name):
    sentences = [*read_conllu(next(data_directory.glob(f"ud/*/{name[:2]}_pud-ud-test.conllu")))]
    for row in (row for sentence in sentences for row in sentence.rows if "ciphered" in name):
        row.form = row.form.lower().translate(CIPHER)
    return sentences


def build_translations(target, source, results, teacher):
    pairs = [SentencePair(t.forms, s.forms) for t, s in zip(target, source, strict=True)]
    encoder_alignments = simalign.align_with_encoder(
        pairs[SCORED], teacher.model.encoder, "itermax"
    )
    alignments = map(
        combine_alignments,
        zip([*aligners.align_with_hmm(pairs)][SCORED], encoder_alignments, strict=True),
    )
    return [*map(Translation.from_parse_result, results, alignments, strict=True)]


def copy_source_tree(prediction, translation):
    thresholded = replace(
        translation,
        alignment=translation.alignment * (translation.alignment >= MIN_HARD_LINK_SCORE),
    )
    return copy_tree(prediction.copy(), thresholded, [word.upos for word in prediction.words])


def project_with_each_method(gold, translations, teacher):
    results = [*teacher.parse_with_scores(gold)]
    predictions = [result.sentence for result in results]
    corpus = [*zip(predictions, translations, strict=True)]
    projector = VotingProjector(
        corpus, DelexicalizedLabeller(t.sentence for ts in translations for t in ts)
    )
    yield "copy, en", [copy_source_tree(prediction, group[0]) for prediction, group in corpus]
    yield "vote, 3 sources", [projector.project_tree(s.copy(), ts) for s, ts in corpus]
    for name, source_count in (("teacher", 0), ("graft, en", 1), ("graft, 3 sources", 3)):
        copies = [replace(result, sentence=result.sentence.copy()) for result in results]
        groups = [group[:source_count] for group in translations]
        yield name, decode_trees(copies, None, AugmentSettings(), teacher.decoder, groups)


def main(model, data_directory):
    teacher = load_predictor(model, SINGLE_PROCESS)
    sources = [read_pud(data_directory, code) for code in SOURCES]
    parsed = [(source, [*teacher.parse_with_scores(source[SCORED])]) for source in sources]
    for name in TARGETS:
        target = read_pud(data_directory, name)
        by_source = [build_translations(target, *source, teacher) for source in parsed]
        for method, trees in project_with_each_method(
            target[SCORED], [*zip(*by_source, strict=True)], teacher
        ):
            scores, statistics = score(target[SCORED], trees), ConfidenceStatistics()
            for tree in trees:
                statistics.add_sentence(tree)
            metrics = " / ".join(f"{scores[metric].f1:.1f}" for metric in ("UAS", "LAS"))
            print(
                f"{name:<14}{method:<18}{metrics}, confidence {100 * statistics.confidence:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
