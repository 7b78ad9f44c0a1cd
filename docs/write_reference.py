"""Write reference.md from the Click commands and the recipe schema. `make reference` runs this."""

import ast
import inspect
import json
import textwrap
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from udgraft.cli.main import main
from udgraft.io.files import read_text, write_text
from udgraft.runs import recipe
from udgraft.runs.loader import BUNDLED_RECIPES

PAGE = Path(__file__).with_name("reference.md")

GUIDE_BY_TABLE = {
    "adapt": "augmenting.md#the-teacher",
    "arms.NAME": "experiments.md#arms-of-your-own",
    "augment": "augmenting.md#methods",
    "distill": "sharing.md#a-small-fast-parser",
    "em": "em.md",
    "experiment": "experiments.md#the-design",
    "lexicon": "augmenting.md#translation-embeddings",
    "morph": "converting.md#morph",
    "pipeline": "pipelines.md",
    "projection": "projection.md#in-augment",
    "student": "augmenting.md#the-student",
    "text": "augmenting.md#which-sentences-are-used",
}

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPE_NAMES = {"array": "list", "object": "table"}
_NO_DEFAULT = (None, "", "-")

_HEADER = """\
# Reference

Every [command](#commands), [setting](#settings) and [bundled recipe](#bundled-recipes).
`make reference` writes this page from the code, so do not edit it."""

Schema = dict[str, Any]


def format_reference() -> str:
    blocks = [
        _HEADER,
        *_format_commands_section(),
        *_format_settings_section(),
        *_format_recipes_section(),
    ]
    return "\n\n".join(blocks) + "\n"


def iterate_commands(parent: click.Context | None = None) -> Iterator[click.Context]:
    """Yield a context for each visible command and group, in the order of `--help`."""
    context = parent or click.Context(main, info_name="udgraft")
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from iterate_commands(click.Context(command, context, name))


def get_setting_schemas() -> dict[str, Schema]:
    """Return the JSON schema of each key, grouped by recipe table."""
    schema, tables = recipe.Recipe.model_json_schema(), {}
    docstrings = _read_field_docstrings()
    for name, field in schema["properties"].items():
        for entry in field.get("patternProperties", {}).values():  # Table names are user-defined.
            name, field = f"{name}.NAME", entry
        if "$ref" in field:
            model_name = field["$ref"].rpartition("/")[2]
            tables[name] = {
                key: setting | {"description": docstrings.get((model_name, key), "")}
                for key, setting in schema["$defs"][model_name]["properties"].items()
            }
    return tables


def _read_field_docstrings() -> dict[tuple[str, str], str]:
    """Return the docstring under each recipe field, by class name and field name.

    Pydantic's `use_attribute_docstrings` would parse the source at every start of the CLI.
    """
    docstrings = {}
    for node in ast.parse(inspect.getsource(recipe)).body:
        for pair in pairwise(node.body if isinstance(node, ast.ClassDef) else []):
            match pair:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    docstrings[node.name, key] = text
    return docstrings


def _format_commands_section() -> Iterator[str]:
    contexts = [
        context for context in iterate_commands() if not isinstance(context.command, click.Group)
    ]
    yield "## Commands"
    yield _format_table(
        ["Command", "Purpose"],
        (
            [
                f"[`{c.command_path}`](#{c.command_path.replace(' ', '-')})",
                _format_summary(c.command),
            ]
            for c in contexts
        ),
    )
    for context in contexts:
        yield from _format_command(context)


def _format_summary(command: click.Command) -> str:
    return _escape_markdown(command.get_short_help_str(limit=200))


def _format_command(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"### {context.command_path}"
    yield f"`{' '.join([context.command_path, *command.collect_usage_pieces(context)])}`"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):  # Click's mark for lines that must not be wrapped.
            lines = [line for line in paragraph.split("\n")[1:] if not line.startswith("Example")]
            yield "\n".join(["```", textwrap.dedent("\n".join(lines)), "```"])
        else:
            yield _escape_markdown(paragraph)
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    if options:
        yield _format_table(
            ["Option", "Effect"], (_format_option(option, context) for option in options)
        )


def _format_option(option: click.Option, context: click.Context) -> list[str]:
    usage = ", ".join([*option.opts, *option.secondary_opts])
    if not option.is_flag:
        usage += f" {option.make_metavar(context)}".replace(" RANGE", "").replace("|", "\\|")
    notes = [option.help or ""]
    default_label = option.show_default
    default = default_label if isinstance(default_label, str) else option.to_info_dict()["default"]
    if option.required:
        notes.append("Required.")
    elif default not in _NO_DEFAULT and not option.is_flag and "default:" not in notes[0].lower():
        notes.append(f"Default: {default}.")
    if option.envvar:
        notes.append(f"Also read from {option.envvar}.")
    return [f"`{usage}`", _escape_markdown(" ".join(notes).strip()).replace("|", "\\|")]


def _format_settings_section() -> Iterator[str]:
    yield "## Settings"
    yield "A recipe also has [`base` and `seed`](recipes.md), and [`grid`](experiments.md#a-grid)."
    for table, keys in get_setting_schemas().items():
        yield f"### `[{table}]`"
        if guide := GUIDE_BY_TABLE.get(table):
            yield f"See the [guide]({guide})."
        yield _format_table(
            ["Key", "Default", "Accepts", "Meaning"],
            (
                [
                    f"`{key}`",
                    _format_value(field["default"]),
                    _format_accepted_values(field),
                    _escape_markdown(field["description"]),
                ]
                for key, field in keys.items()
            ),
        )


def _format_accepted_values(schema: Schema) -> str:
    if "anyOf" in schema:
        choices = (choice for choice in schema["anyOf"] if choice.get("type") != "null")
        return ", or ".join(map(_format_accepted_values, choices))
    if "const" in schema or "enum" in schema:
        return ", ".join(map(_format_value, schema.get("enum") or [schema["const"]]))
    if "$ref" in schema:
        return _TYPE_NAMES["object"]
    if "items" in schema:
        return f"list of {_format_accepted_values(schema['items'])}"
    bounds = " and ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_TYPE_NAMES.get(schema['type'], schema['type'])} {bounds}".strip()


def _format_value(value: Any) -> str:
    return "none" if value is None else f"`{json.dumps(value, ensure_ascii=False)}`"


def _format_recipes_section() -> Iterator[str]:
    rows = []
    for path in sorted(BUNDLED_RECIPES.glob("*.toml"), key=lambda path: path.stem):
        text = read_text(path)
        link = f"[`{path.stem}`](../toolkit/udgraft/recipes/{path.name})"
        base = tomllib.loads(text).get("base")
        purpose = text.partition("\n")[0].removeprefix("# ")
        rows.append([link, f"`{base}`" if base else "", _escape_markdown(purpose)])
    yield "## Bundled recipes"
    yield _format_table(["Recipe", "Based on", "Purpose"], rows)


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    return "\n".join([header, "|---" * len(headings) + "|", *body])


def _escape_markdown(text: str) -> str:
    """Escape `<` and `*` outside code spans, where Markdown would treat them as markup."""
    segments = text.split("`")
    segments[::2] = (segment.replace("<", "\\<").replace("*", "\\*") for segment in segments[::2])
    return "`".join(segments)


if __name__ == "__main__":
    with write_text(PAGE) as page:
        page.write(format_reference())
