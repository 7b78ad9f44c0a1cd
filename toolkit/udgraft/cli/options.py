"""Click parameter types, options and arguments that several commands share."""

from pathlib import Path

import click

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
FILE_OR_STDIN = click.Path(allow_dash=True, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)


class _LanguageList(click.ParamType[list[str]]):
    name = "langs"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[str]:
        labels = [label.strip() for label in value.split(",") if label.strip()]
        return labels or self.fail("name at least one language, as in br,tl,yo", param, ctx)


LANGUAGES = _LanguageList()

files_argument = click.argument("files", nargs=-1, required=True, type=FILE_OR_STDIN)
overrides_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a recipe setting, as in training.epochs=3. Repeatable.",
)
input_format_option = click.option(
    "--format",
    "input_format",
    type=click.Choice(["auto", "conllu", "text", "tokens"]),
    default="auto",
    help="text and tokens have one sentence per line; tokens is split at spaces only.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "fp16", "bf16", "int8"]),
    default="auto",
    help="The encoder's numeric precision. Default: 16 bits if the hardware supports it. "
    "int8 is the fastest on a CPU, and a distilled model's default there.",
)
output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default="-",
    help="Write to this file instead of standard output.",
)
overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace the output even if it was modified or not written by udgraft.",
)
ignore_subtypes_option = click.option(
    "--ignore-subtypes", is_flag=True, help="Ignore relation subtypes: nmod:poss equals nmod."
)


def check_single_stdin(*paths: Path | None) -> None:
    """Raise `click.UsageError` if more than one of `paths` is `-`."""
    if paths.count(Path("-")) > 1:
        raise click.UsageError("only one file can be standard input (-)")


class MultiValueCommand(click.Command):
    """A command whose `--train`, `--dev` and `--raw` options accept several values each."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            last_option = expanded_args[-2] if len(expanded_args) > 1 else ""
            if last_option in ("--train", "--dev", "--raw") and not argument.startswith("-"):
                expanded_args.append(last_option)
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)
