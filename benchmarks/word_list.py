"""How much of the gain from translation embeddings a word list gives without parallel text.

Draws the best-aligned words from a language's parallel text, each with one translation, and imports
them into a data directory that has only raw text. Scores TEACHER on gold words: alone, with the
parallel text's embeddings, and with the word list's.

    python benchmarks/word_list.py DATA TEACHER OUT --langs quc,br [--half odd] [--set KEY=VALUE]...
"""

import csv
import subprocess
import sys
from heapq import nlargest
from itertools import accumulate

import click
from accuracy import DIRECTORY, HALVES

import udgraft
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.io.files import read_json
from udgraft.parser.metadata import get_trained_languages, read_model_metadata
from udgraft.report.tables import print_table
from udgraft.runs.loader import load_recipe
from udgraft.runs.records import RunDirectory
from udgraft.text.corpora import find_raw_text
from udgraft.training.lexicon import load_lexicon
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.sentence import has_letters
from udgraft.workflows.fixed_graph import FixedPathGraph
from udgraft.workflows.parse import load_predictor
from udgraft.workflows.runner import StageRunner
from udgraft.workflows.text_stages import GLOSSES_FILE, TargetData
from udgraft.workflows.treebank_stages import add_lexicon_stage


@click.command(help=__doc__)
@click.argument("data", type=DIRECTORY)
@click.argument("teacher", type=DIRECTORY)
@click.argument("out", type=DIRECTORY)
@click.option("--langs", default="quc")
@click.option("--half", type=click.Choice([*HALVES]), default="even")
@click.option("--entries", "entry_count", default=1000, help="The size of the word list.")
@click.option("--words", "word_count", default=2000, help="The size of the test sample.")
@click.option("--set", "overrides", multiple=True)
def run_benchmark(data, teacher, out, langs, half, entry_count, word_count, overrides):
    catalogue, recipe, rows = Catalogue(data / "ud"), load_recipe("standard", overrides), []
    for language in map(catalogue.resolve_language, langs.split(",")):
        directory = out / language.code
        lexicons = {}
        for name, source in {"parallel": data, "list": directory / "data"}.items():
            if name == "list":
                glosses = read_json(directory / "parallel/work" / language.code / GLOSSES_FILE)
                write_word_list(directory / "words.csv", glosses, entry_count)
                files = [directory / "words.csv", find_raw_text(data, language)]
                command = ["import", *files, "--lang", language.code, "--data", source]
                subprocess.run([sys.executable, "-m", "udgraft", *command], check=True)
            target_data = TargetData(source, catalogue, [language])
            lexicons[name] = create_lexicon(target_data, recipe, teacher, directory / name)
        treebank = catalogue.get_treebanks(language)[0]
        gold = [*udgraft.read(treebank.test[0])][HALVES[half]]
        gold = gold[: sum(n <= word_count for n in accumulate(len(s.words) for s in gold))]
        rows += score_lexicons(teacher, lexicons, gold, treebank.name)
    print_table(["Test set", "Evidence", "Agreement", "Words", "UPOS", "UAS", "LAS"], rows)


def write_word_list(path, glosses, entry_count):
    """Write the `entry_count` words with the most links to one translation, alphabetically."""
    entries = (
        max((count, word, x) for x, count in counts.items() if has_letters(x))
        for word, counts in glosses.items()
        if has_letters(word) and any(map(has_letters, counts))
    )
    best = {}
    for _, word, translation in nlargest(2 * entry_count, entries):
        if len(best) < entry_count:
            best.setdefault(word.lower(), translation)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("word", "gloss"), *sorted(best.items())])


def create_lexicon(data, recipe, teacher, run_directory):
    """Run the stages up to the lexicon. Return its path and the results of its stage."""
    graph, codes = (
        FixedPathGraph(run_directory),
        get_trained_languages(read_model_metadata(teacher)),
    )
    (language,) = data.languages
    path = add_lexicon_stage(graph, data, recipe, language, teacher, {*codes})
    runner, stages = StageRunner(graph), graph.get_ordered_stages()
    with runner.open_run("augment", recipe, None):
        runner.run_stages(stages)
    return path, RunDirectory(run_directory).read_record().stages[stages[-1].record_name].results


def score_lexicons(teacher, lexicons, gold, test_name):
    """Yield a table row for `teacher` alone, and one for each of `lexicons`."""
    predictor = load_predictor(teacher, SINGLE_PROCESS)
    for name, (path, results) in {"none": (None, {}), **lexicons}.items():
        if path:
            predictor.model.encoder.add_lexicon(name, *load_lexicon(path))
        scores = udgraft.score(gold, [*predictor.parse(gold, language=name)])
        agreement = 100 * results["agreement"] if results else None
        values = (scores[metric].f1 for metric in ("UPOS", "UAS", "LAS"))
        yield [test_name, name, agreement, results.get("words"), *values]


if __name__ == "__main__":
    run_benchmark()
