"""Token and sentence F1 of the rules on the `# text` of treebanks that are written with spaces.

    python benchmarks/segmentation.py DATA [--split dev] [--baseline OLD_CHECKOUT] [TREEBANK...]

The sentences are joined into paragraphs of ten. The profile is trained on those paragraphs, without
their tokens or sentence ends. `--baseline` also scores a checkout of release 0.1.0.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import unicodedata
from itertools import accumulate, batched, pairwise
from pathlib import Path
from statistics import mean

PARAGRAPH_SENTENCES = 10
MIN_SPACE_FRACTION = 0.5  # Of the tokens of a treebank that is written with spaces.


def read_gold_sentences(path: Path) -> list[tuple[str, list[str]]]:
    """Return each sentence's text and surface tokens. The baseline has another CoNLL-U reader."""
    sentences = []
    for block in unicodedata.normalize("NFC", path.read_text("utf-8")).split("\n\n"):
        text, tokens, last_covered_id = "", [], 0
        for line in block.splitlines():
            fields = line.split("\t")
            if line.startswith("#"):
                key, _, value = line[1:].partition("=")
                text = value.strip() if key.strip() == "text" else text
            elif "." not in fields[0] and int(fields[0].partition("-")[0]) > last_covered_id:
                last_covered_id = int(fields[0].rpartition("-")[2])
                tokens.append(fields[1])
        if text and count_characters(text) == sum(map(count_characters, tokens)):
            sentences.append((text, tokens))
    return sentences


def count_characters(text: str) -> int:
    return sum(not (c.isspace() or unicodedata.category(c) == "Cf") for c in text)


def compute_f1(gold: list[str], predicted: list[str]) -> float:
    """Return the F1 of character spans in percent, as the CoNLL 2018 scorer defines it."""
    first, second = (
        {*pairwise(accumulate(map(count_characters, items), initial=0))}
        for items in (gold, predicted)
    )
    return 200 * len(first & second) / (len(first) + len(second))


def score_treebank(path: Path, use_profile: bool) -> list[float] | None:
    """Return token F1, sentence F1, tokens and CPU seconds, or None for text without spaces."""
    from udgraft.text.pipeline import Pipeline

    gold = read_gold_sentences(path)
    texts, tokens = [text for text, _ in gold], [token for _, forms in gold for token in forms]
    space_count = sum(text.count(" ") for text in texts)
    if space_count <= MIN_SPACE_FRACTION * len(tokens) or 2 * tokens.count("_") > len(tokens):
        return None
    paragraphs = [" ".join(batch) for batch in batched(texts, PARAGRAPH_SENTENCES, strict=False)]
    code = path.name.partition("_")[0]
    if hasattr(Pipeline, "with_clitics_of"):  # Release 0.1.0, as a baseline.
        segment_text = Pipeline().with_clitics_of(code).segment
    else:
        from udgraft.text.orthography import Orthography
        from udgraft.text.orthography_training import train_orthography

        orthography = train_orthography(paragraphs) if use_profile else Orthography()
        segment_text = (
            Pipeline().with_orthography(code, orthography).with_language(code).segment_text
        )
    next(segment_text(["Patterns compile on first use.\n"], "paragraphs"))
    start = time.process_time()
    sentences = [*segment_text((f"{paragraph}\n" for paragraph in paragraphs), "paragraphs")]
    seconds = time.process_time() - start
    return [
        compute_f1(tokens, [form for sentence in sentences for form in sentence.forms]),
        compute_f1(texts, ["".join(sentence.forms) for sentence in sentences]),
        len(tokens),
        seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("treebanks", nargs="*")
    parser.add_argument("--split", default="test", choices=["train", "dev", "test"])
    parser.add_argument("--baseline", type=Path, help="A checkout of release 0.1.0.")
    parser.add_argument("--no-profile", action="store_true", help="Use only the default rules.")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    results = {}
    for path in sorted(arguments.data.glob(f"ud/UD_*/*-ud-{arguments.split}.conllu")):
        name = path.parent.name.removeprefix("UD_")
        is_selected = name in (arguments.treebanks or [name])
        if is_selected and (scores := score_treebank(path, not arguments.no_profile)):
            results[name] = scores
    if arguments.json:
        print(json.dumps(results))
        return
    versions = {"": results}
    if arguments.baseline:
        command = [sys.executable, __file__, arguments.data, *arguments.treebanks, "--json"]
        command += ["--no-profile", f"--split={arguments.split}"]
        environment = os.environ | {"PYTHONPATH": str(arguments.baseline / "toolkit")}
        baseline = json.loads(subprocess.check_output(command, env=environment))
        versions = {" before": baseline, " after": results}
    print_results(versions)


def print_results(versions: dict[str, dict[str, list[float]]]) -> None:
    from udgraft.report.tables import print_table

    columns = {
        f"{metric}{label}": [scores[index] for scores in results.values()]
        for index, metric in enumerate(("Tokens", "Sentences"))
        for label, results in versions.items()
    }
    names = next(iter(versions.values()))
    rows = [*map(list, zip(names, *columns.values(), strict=True))]
    print_table(["Treebank", *columns], [*rows, ["Mean", *map(mean, columns.values())]])
    for label, results in versions.items():
        token_count, seconds = (sum(scores[i] for scores in results.values()) for i in (2, 3))
        print(f"Tokens per CPU second{label}: {token_count / seconds:,.0f}")


if __name__ == "__main__":
    main()
