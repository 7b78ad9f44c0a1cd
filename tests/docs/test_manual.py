import re
import shutil
import tomllib
from itertools import takewhile

import click
import pytest

from manual import (
    DOCS,
    PAGES,
    ROOT,
    read_code_blocks,
    read_prose,
    read_section,
    split_command_lines,
)
from support import INPUTS
from udgraft.cli.main import main
from udgraft.runs.loader import BUNDLED_RECIPES

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@parametrize_pages
def test_relative_links_resolve(page):
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#]*)#?([^)"]*)', read_prose(page))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or read_section(target, anchor) is not None, f"{name}#{anchor}"


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_manual_is_within_word_limit():
    pages = {ROOT / "README.md", *DOCS.glob("*.md")} - {DOCS / "reference.md"}
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 18_000


@parametrize_pages
def test_examples_use_existing_commands_and_options(page):
    for code in read_code_blocks(page, "") + read_code_blocks(page, "sh"):
        calls = re.findall(r"(?:^|\s)udgraft ((?:\\\n|.)*)", code)
        for words in split_command_lines("\n".join(calls)):
            command = main
            while isinstance(command, click.Group) and not words[0].startswith("-"):
                command = command.get_command(click.Context(command), name := words.pop(0))
                assert command, name
            option_names = {
                name for p in command.get_params(click.Context(command)) for name in p.opts
            }
            arguments = takewhile(lambda word: word != "|", words)
            assert {
                word for word in arguments if re.fullmatch(r"--?[a-z][a-z-]*", word)
            } <= option_names


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_code_blocks(page, "python") and page.stem != "tutorial"],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(read_code_blocks(page, "python"))
    shutil.copytree(tiny_model, "out/sample/teacher/model")
    for name in re.findall(r'"([\w.-]+\.(?:conllu|txt))"', program):
        shutil.copy(INPUTS / "multiword_tokens.conllu", name)
    exec(compile(program, page.name, "exec"), {})


def test_papers_page_names_existing_recipes():
    rows = [line.split("|") for line in read_prose(DOCS / "papers.md").splitlines()]
    commands = " ".join(cells[2] for cells in rows if len(cells) == 4)
    recipes = {*re.findall(r"`([\w.-]+)`", commands)}
    assert "mao-breton" in recipes
    assert recipes <= {path.stem for path in BUNDLED_RECIPES.glob("*.toml")}


def test_architecture_page_matches_import_layers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    table = read_section(DOCS / "architecture.md", "packages")
    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == layers[::-1]
