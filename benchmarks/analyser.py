"""Score the Tagalog rules on Tagalog-Ugnayan. Only totals are printed, to keep it held out.

python benchmarks/analyser.py DATA
"""

import sys
from pathlib import Path

from udgraft.evaluation.scores import score
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Row, Sentence, get_surface_tokens


def split_tokens(sentence, analyser):
    """Return the gold tokens of `sentence`, split into words by `analyser`."""
    rows = []
    word_count = 0
    for token in get_surface_tokens(sentence):
        words = analyser.split(token.form) if analyser else [token.form]
        if len(words) > 1:
            rows.append(Row(f"{word_count + 1}-{word_count + len(words)}", token.form))
        rows += [Row(str(number), word) for number, word in enumerate(words, word_count + 1)]
        word_count += len(words)
    return Sentence(rows)


def compute_f1_scores(gold, system):
    """Return F1 by metric. The scorer requires trees, so each word depends on the previous one."""
    for sentence in system:
        for head, word in enumerate(sentence.words):
            word.head = head
    return {metric: result.f1 for metric, result in score(gold, system).items()}


def evaluate_analyser(gold, analyser):
    words = [Sentence([Row(row.id, row.form) for row in sentence.rows]) for sentence in gold]
    tokens = [split_tokens(sentence, analyser) for sentence in gold]
    for sentence in words:
        for word in sentence.words:
            word.lemma = word.form
        if analyser:
            analyser.annotate_sentence(sentence)
    word_scores = compute_f1_scores(gold, words)
    return word_scores["Lemmas"], word_scores["UFeats"], compute_f1_scores(gold, tokens)["Words"]


def main(data):
    gold = list(read_conllu(data / "ud/UD_Tagalog-Ugnayan/tl_ugnayan-ud-test.conllu"))
    settings = PipelineSettings(analyser="tagalog")
    systems = {
        "no rules": None,
        "rules": Pipeline(settings).analyser,
        "rules and raw text": Pipeline.train(settings, raw=[data / "raw/tl.txt"]).analyser,
    }
    print(f"{'':20}{'Lemmas':>8}{'UFeats':>8}{'Words':>8}")
    for name, analyser in systems.items():
        print(
            f"{name:20}" + "".join(f"{value:8.2f}" for value in evaluate_analyser(gold, analyser))
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
