"""How good each method's trees are, on languages whose treebanks the teacher has not seen.

Each method runs as `udgraft augment` runs it, then gives trees to the words of the gold sentences.
These have no translations, so `graft` is the teacher and the bigram model alone.

    python benchmarks/stand_ins.py TEACHER DATA OUT --langs hu,kk,lt,mr,ta --split test
"""

from dataclasses import replace
from functools import reduce
from operator import add
from pathlib import Path

import click

from udgraft.augment.methods import decode_trees
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.evaluation.scores import score
from udgraft.parser.metadata import get_trained_languages, read_model_metadata
from udgraft.runs.loader import load_recipe
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.augment import plan_augmentation
from udgraft.workflows.fixed_graph import FixedPathGraph
from udgraft.workflows.parse import load_predictor
from udgraft.workflows.runner import StageRunner
from udgraft.workflows.text_stages import TargetData

METHODS = ("self", "unsup", "graft")
DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("teacher", type=DIRECTORY)
@click.argument("data", type=DIRECTORY)
@click.argument("out", type=DIRECTORY)
@click.option("--langs", default="hu,kk,lt,mr,ta")
@click.option("--split", type=click.Choice(["dev", "test"]), default="dev")
@click.option("--set", "overrides", multiple=True)
def main(teacher, data, out, langs, split, overrides):
    catalogue, predictor = Catalogue(data / "ud"), load_predictor(teacher, SINGLE_PROCESS)
    trained_languages = get_trained_languages(read_model_metadata(teacher))
    scores_by_method = {method: [] for method in METHODS}
    print(f"{'UAS / LAS':<18}", *(f"{method:>13}" for method in METHODS))
    for language in map(catalogue.resolve_language, langs.split(",")):
        if language.code in trained_languages:
            raise click.ClickException(f"the teacher was trained on {language.code}")
        paths = [path for t in catalogue.get_treebanks(language) for path in getattr(t, split)]
        gold = [sentence for path in paths for sentence in read_conllu(path)]
        results = [*predictor.parse_with_scores(gold)]
        for method in METHODS:
            settings = [f"augment.method={method}", "augment.sentences=10", *overrides]
            recipe = load_recipe("laptop-mbert", [*settings, "augment.projection_weight=0"])
            graph = FixedPathGraph(out)
            plan = plan_augmentation(
                graph, TargetData(data, catalogue, [language]), recipe, teacher
            )
            runner = StageRunner(graph)
            with runner.open_run("augment", recipe, plan):
                runner.run_stages(plan.stages[:-1])
            models = plan.stages[-1].load_stage().load_em_models()
            copies = [replace(result, sentence=result.sentence.copy()) for result in results]
            trees = decode_trees(copies, models, recipe.augment, predictor.decoder)
            scores_by_method[method].append(score(gold, trees))
        print_row(language.code, [scores[-1:] for scores in scores_by_method.values()])
    print_row("pooled", scores_by_method.values())


def print_row(name, scores_by_method):
    def pool_f1(scores, metric):
        return reduce(add, (each[metric] for each in scores)).f1

    cells = (f"{pool_f1(s, 'UAS'):5.2f} / {pool_f1(s, 'LAS'):5.2f}" for s in scores_by_method)
    print(f"{name:<18}", *cells, flush=True)


if __name__ == "__main__":
    main()
