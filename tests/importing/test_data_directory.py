import shutil
import textwrap

import pytest

from support import INPUTS, assert_input_error, build_set_options, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.projection.corpora import find_parallel_corpora, find_word_lists, read_word_lists
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import resolve_language

SOURCES = INPUTS / "sources"
WORD_FILES = [SOURCES / "words.mt.txt", SOURCES / "words.en.txt"]
BRETON_LINES = (SAMPLE_DATA / "raw" / "br.txt").read_text("utf-8").splitlines()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_repeated_and_edited_imports_add_only_new_items(run_import, tmp_path):
    sources = [SOURCES / "toolbox.txt", SOURCES / "mark.usfm", *WORD_FILES]
    run_import(*sources, ("notes.txt", "Ġie l-kelb.\n"))
    before = read_files(tmp_path / "data")
    assert "nothing new" in run_import(*sources).result.stdout
    assert read_files(tmp_path / "data") == before
    run_import(("notes.txt", "Ġie l-kelb.\nĠiet it-tifla.\n"))
    added = {tmp_path / "data/raw/notes-2.mt.txt": "Ġiet it-tifla.\n".encode()}
    assert read_files(tmp_path / "data") == before | added


@pytest.mark.parametrize("is_imported", [False, True])
def test_aligned_word_files_are_a_lexicon(run_import, tmp_path, is_imported):
    data, language = tmp_path / "data", resolve_language("mt")
    if is_imported:
        assert "a lexicon of 10 entries" in run_import(*WORD_FILES).result.stdout
    else:
        shutil.copytree(SOURCES, data / "parallel")
    entries = read_word_lists(find_word_lists(data, language))
    assert (len(entries), entries[-1]) == (10, ("ktieb", "book", ""))
    assert not find_parallel_corpora(data, language, {"en"})


def test_wrapped_text_is_unwrapped(run_import):
    paragraph = " ".join(BRETON_LINES[:30])
    wrapped = textwrap.fill(paragraph, 70, break_on_hyphens=False)
    assert run_import(("a.txt", wrapped), lang="br").lines == [paragraph]


def test_file_in_another_language_is_reported(run_import):
    assert_input_error(run_import(SOURCES / "verse_range.en.txt").result, "is in English")
    assert "looks like English" in run_import(("a.txt", "It is the end.")).result.stderr


def test_augment_runs_on_several_imports(run_import, tmp_path, tiny_model, tiny_recipe):
    data = tmp_path / "data"
    run_import(("a.txt", "\n".join(BRETON_LINES[:6])), lang="br")
    imported = run_import(("b.txt", "\n".join(BRETON_LINES[6:12])), lang="br")
    assert "udgraft fetch --only ud" in imported.result.stdout
    shutil.copy(SOURCES / "toolbox.txt", data)
    command = ["augment", "--langs=br", "--data", data, "--recipe", tiny_recipe, "--ranks=1"]
    command += ["--method=self", "--out", tmp_path / "out"]
    assert_input_error(run_udgraft(*command), "udgraft fetch --only ud")
    result = run_udgraft(*command, "--teacher", tiny_model)
    assert "toolbox.txt: is not used" in result.stderr
    assert "udgraft import" in result.stderr
    texts = {sentence.get_comment("text") for sentence in read_conllu(tmp_path / "out/br.conllu")}
    assert texts & {*BRETON_LINES[:6]}
    assert texts & {*BRETON_LINES[6:12]}


@pytest.mark.parametrize(("max_agreement", "word_count"), [(1, 20), (0, 0)])
def test_word_list_alone_gives_translation_embeddings(
    run_import, tmp_path, tiny_model, tiny_recipe, max_agreement, word_count
):
    words = sorted({word for word in " ".join(BRETON_LINES).lower().split() if word.isalpha()})
    rows = "".join(f"{word},{word[::-1]}s\n" for word in words[:20])
    sources = ("a.txt", "\n".join(BRETON_LINES[:8])), ("words.csv", f"Breton,English\n{rows}")
    run_import(*sources, lang="br")
    command = ["augment", "--langs=br", "--data", tmp_path / "data", "--recipe", tiny_recipe]
    command += build_set_options(lexicon__max_words=99, lexicon__max_agreement=max_agreement)
    result = run_udgraft(*command, "--ranks=1", "--teacher", tiny_model, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    assert f"; {word_count} words get translation embeddings" in result.stderr


@pytest.mark.parametrize(
    "name", ["pairs.xlsx", "pairs.tsv", "mark.usfm", "toolbox.txt", "story.flextext"]
)
def test_parse_names_the_import_command(tiny_model, name):
    assert_input_error(run_udgraft("parse", tiny_model, SOURCES / name), name, "udgraft import")
