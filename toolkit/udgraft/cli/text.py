"""`udgraft analyse` and `pipeline`, the commands for segmenters and morphological analysers."""

from pathlib import Path

import click

from udgraft.cli import options
from udgraft.cli.options import EXISTING_DIRECTORY, EXISTING_FILE, OUTPUT_DIRECTORY


@click.command("analyse")
@click.argument("rules")
@click.argument("words", nargs=-1)
@click.option(
    "-i",
    "--input",
    "input_path",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Annotate this CoNLL-U file, or raw text, instead of WORDS.",
)
@click.option(
    "--raw",
    multiple=True,
    type=EXISTING_FILE,
    help="Raw text, whose word counts rank the analyses. Repeatable.",
)
@options.output_option
@options.overwrite_option
def analyse_text(
    rules: str,
    words: tuple[str, ...],
    input_path: Path | None,
    raw: tuple[Path, ...],
    output: Path,
    overwrite: bool,
) -> None:
    """Find lemmas, features and multiword tokens with finite-state rules.

    RULES is a rule file, or `tagalog`. For WORDS it prints token, word, lemma, UPOS and
    features. With --input it writes CoNLL-U with new LEMMA and FEATS columns.

    \b
    Examples:
      udgraft analyse tagalog sumusulat binili magandang
      udgraft analyse my.rules --raw data/raw/tl.txt -i parsed.conllu -o lemmas.conllu
    """
    from udgraft.data.pipeline_data import PipelineTrainingData
    from udgraft.io.files import write_text
    from udgraft.io.outputs import guard_output
    from udgraft.runs.recipe import PipelineSettings, Recipe
    from udgraft.text.analyser import Reading
    from udgraft.text.reading import read_sentences
    from udgraft.treebank.conllu import format_sentence

    if bool(words) == bool(input_path):
        raise click.UsageError("exactly one of WORDS and --input is required")
    if any("\udc80" <= character <= "\udcff" for character in "".join(words)):
        raise click.UsageError("WORDS are not valid UTF-8")
    if len(words) == 1 and words[0].endswith((".conllu", ".txt")):
        raise click.UsageError(f"WORDS is a file name; use --input {words[0]}")
    recipe = Recipe(pipeline=PipelineSettings(analyser=rules))
    training_data = PipelineTrainingData(recipe, "", [], [], []).add_raw_text(raw)
    inputs = [*training_data.files, *filter(None, [input_path])]
    with guard_output(output, overwrite=overwrite, inputs=inputs), write_text(output) as file:
        pipeline = training_data.train_pipeline()
        analyser = pipeline.analyser
        assert analyser
        for sentence in read_sentences(input_path, "auto", pipeline) if input_path else []:
            analyser.annotate_sentence(sentence)
            file.write(format_sentence(sentence))
        for token in " ".join(words).split():
            for word in analyser.split(token):
                reading = analyser.analyse(word, starts_sentence=True) or Reading("_")
                fields = token, word, reading.lemma, reading.upos or "_", reading.feats
                file.write("\t".join(fields) + "\n")


@click.command("pipeline", cls=options.MultiValueCommand)
@click.argument("model", type=EXISTING_DIRECTORY)
@click.option("--recipe", "recipe_name", help="A bundled recipe or a TOML file, for [pipeline].")
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, as in pipeline.segmenter=punkt. Repeatable.",
)
@click.option("--train", type=EXISTING_FILE, multiple=True, help="Treebanks for the segmenter.")
@click.option("--raw", type=EXISTING_FILE, multiple=True, help="Raw text of the language.")
@click.option("--data", type=EXISTING_DIRECTORY, help="Exclude its dev and test sets from --raw.")
@click.option("--held-out", type=EXISTING_FILE, multiple=True, help="More treebanks to exclude.")
@click.option("--lang", help="The language of the pipeline. Default: from the --train name.")
@click.option("--out", type=OUTPUT_DIRECTORY, help="Write a new model directory, not to MODEL.")
@options.overwrite_option
def set_model_pipeline(
    model: Path,
    recipe_name: str | None,
    overrides: tuple[str, ...],
    train: tuple[Path, ...],
    raw: tuple[Path, ...],
    data: Path | None,
    held_out: tuple[Path, ...],
    lang: str | None,
    out: Path | None,
    overwrite: bool,
) -> None:
    """Add an orthography profile, a segmenter or an analyser to a model, without retraining it.

    The new pipeline replaces the old one. With no option, print the model's settings.

    \b
    udgraft pipeline MODEL --raw data/raw/mt.txt --lang mt
    udgraft pipeline MODEL --set pipeline.segmenter=trained --train fr_sequoia-ud-train.conllu
    """
    from udgraft.parser.metadata import load_pipeline
    from udgraft.runs.loader import load_recipe
    from udgraft.workflows.pipeline import attach_pipeline

    if (data or held_out) and not raw:
        raise click.UsageError("--data and --held-out require --raw.")
    if not (recipe_name or overrides or train or raw or lang or out):
        for key, value in load_pipeline(model).settings:
            click.echo(f'{key} = "{value}"')
        return
    for override in overrides:
        if not override.strip().startswith(("pipeline", "seed", "text.drop_leaks")):
            message = f"--set accepts pipeline.KEY, seed or text.drop_leaks here, not {override}."
            raise click.UsageError(message)
    model_directory = attach_pipeline(
        model,
        load_recipe(recipe_name or "laptop", overrides),
        treebanks=train,
        raw=raw,
        held_out=held_out,
        data_directory=data,
        language=lang or "",
        output_directory=out,
        overwrite=overwrite,
    )
    click.echo(model_directory)
