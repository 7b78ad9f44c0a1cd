"""Zero-shot accuracy of the default recipe on eight low-resource languages.

Trains one student for all of them with their treebanks withheld, and scores it and its teacher on
gold words. Choose settings on the odd-numbered test sentences, and report the even-numbered ones.
`--input text` adds the LAS from each sentence's untokenized text.

    python benchmarks/accuracy.py DATA OUT [--half odd] [--teacher MODEL] [--set KEY=VALUE]...
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import click

import udgraft
from udgraft.augment.assessment import Assessment
from udgraft.report.tables import print_table
from udgraft.runs.records import RunDirectory
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.sentence import BLANK, reconstruct_text

SUITE = "am,bm,fo,kmr,mt,quc,tt,wo"
HALVES = {"odd": slice(0, None, 2), "even": slice(1, None, 2)}
DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("data", type=DIRECTORY)
@click.argument("out", type=DIRECTORY)
@click.option("--langs", default=SUITE)
@click.option("--half", type=click.Choice([*HALVES]), default="even")
@click.option("--teacher", type=DIRECTORY, help="Share one teacher between trials.")
@click.option("--models", default="teacher,student", help="The models to score.")
@click.option("--input", "input_type", type=click.Choice(["words", "text"]), default="words")
@click.option("--set", "overrides", multiple=True)
def run_benchmark(data, out, langs, half, teacher, models, input_type, overrides):
    withheld = json.dumps(sorted({*SUITE.split(","), *langs.split(",")}))
    command = [sys.executable, "-m", "udgraft", "augment", f"--langs={langs}", f"--data={data}"]
    command += ["--student", f"--out={out}", *([f"--teacher={teacher}"] if teacher else [])]
    command += [f"--set={override}" for override in (f"data.withhold={withheld}", *overrides)]
    subprocess.run(command, check=True, stdout=sys.stderr)

    catalogue = Catalogue(data / "ud")
    languages = map(catalogue.resolve_language, langs.split(","))
    treebanks = [t for language in languages for t in catalogue.get_treebanks(language) if t.test]
    headings, columns = ["Test set"], []
    for name in models.split(","):
        directory = teacher if teacher and name == "teacher" else out / name / "model"
        headings += [f"{name} UAS", "LAS", *(["LAS from text"] if input_type == "text" else [])]
        headings += ["UFeats", "Lemmas", "copied"]
        scores = score_treebanks(directory, treebanks, HALVES[half], input_type == "text")
        columns += zip(*scores, strict=True)
    rows = [[treebank.name, *values] for treebank, *values in zip(treebanks, *columns, strict=True)]
    print_table(headings, [*rows, ["Mean", *map(average_scores, columns)]])
    if "student UAS" in headings:
        print_estimates(out, treebanks, columns[headings.index("student UAS")])


def print_estimates(run_directory, treebanks, scores):
    """Compare the student's LAS `scores` with the estimates in the run's verdicts."""
    records, rows = RunDirectory(run_directory).read_record().stages, []
    for treebank, las in zip(treebanks, scores, strict=True):
        fields = records[f"{treebank.language.code} trees"].results["assessment"]
        estimate = Assessment.model_validate(fields).estimate_las().value
        rows.append([treebank.name, las, estimate, abs(estimate - las)])
    mean_row = ["Mean", None, None, mean(row[-1] for row in rows)]
    print_table(["Test set", "LAS", "Estimate", "Error"], [*rows, mean_row])


def average_scores(values):
    scores = [value for value in values if value is not None]
    return mean(scores) if scores else None


def score_treebanks(model_directory, treebanks, half, include_text=False):
    """Yield each treebank's columns. The model identifies the language.

    UFeats, Lemmas and the Lemmas of copying the form are None where the treebank has no values.
    """
    parser = udgraft.load(model_directory)
    for treebank in treebanks:
        gold = [sentence for path in treebank.test for sentence in udgraft.read(path)][half]
        scores = udgraft.score(gold, parser.parse(gold))
        words = [word for sentence in gold for word in sentence.words]
        values = [scores["UAS"].f1, scores["LAS"].f1]
        if include_text:
            text = "\n".join(map(reconstruct_text, gold))
            values.append(udgraft.score(gold, parser.parse(text, layout="text"))["LAS"].f1)
        has_features = any(word.feats != BLANK for word in words)
        values.append(scores["UFeats"].f1 if has_features else None)
        copied = 100 * mean(word.lemma in (word.form, BLANK) for word in words)
        has_lemmas = any(word.lemma != BLANK for word in words)
        yield values + ([scores["Lemmas"].f1, copied] if has_lemmas else [None, None])


if __name__ == "__main__":
    run_benchmark()
