import re
import runpy
import subprocess
import sys

import click
import pytest

from manual import DOCS
from udgraft.runs.recipe import Recipe

script = runpy.run_path(str(DOCS / "write_reference.py"))
COMMANDS = [c for c in script["iterate_commands"]() if not isinstance(c.command, click.Group)]


def test_reference_page_is_current():
    is_current = script["PAGE"].read_text("utf-8") == script["format_reference"]()
    assert is_current, "docs/reference.md is stale: run `make reference`"


def test_reference_lists_all_recipe_defaults():
    defaults = Recipe().model_dump()
    listed = {
        table: {key: field["default"] for key, field in keys.items()}
        for table, keys in script["get_setting_schemas"]().items()
    }
    assert listed.pop("arms.NAME")
    assert listed == {t: keys for t, keys in defaults.items() if isinstance(keys, dict) and keys}


def test_each_setting_has_one_line_description():
    undocumented = [
        f"{table}.{key}"
        for table, keys in script["get_setting_schemas"]().items()
        for key, field in keys.items()
        if len(field["description"].splitlines()) != 1
    ]
    assert undocumented == []


@pytest.mark.parametrize("context", COMMANDS, ids=lambda context: context.command_path)
def test_each_command_help_has_example(context):
    after_usage = context.get_help().partition("\n")[2]
    assert re.search(rf"^ +(\S+ )*{context.command_path} \S", after_usage, re.MULTILINE)


@pytest.mark.parametrize("context", COMMANDS, ids=lambda context: context.command_path)
def test_each_option_has_help(context):
    options = (
        parameter for parameter in context.command.params if isinstance(parameter, click.Option)
    )
    assert not [option.name for option in options if not option.help]


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "udgraft", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert {"click", "numpy", "pydantic", "rich", "torch"} & {*imports} == {"click"}
