"""Seeded mutation fuzzing of each input format. A reader may raise only `InputError`.

UDGRAFT_FUZZ_ROUNDS=5000 runs more mutations.
"""

import os
import random
import re
from contextlib import suppress

import pytest

from support import INPUTS, run_udgraft
from udgraft.errors import InputError
from udgraft.parser.lemmas import apply_edit_script, compute_edit_script
from udgraft.parser.tokenization import WordVectors
from udgraft.projection.alignment import SentencePair
from udgraft.projection.apertium import load_lexicon
from udgraft.runs.loader import BUNDLED_RECIPES, load_recipe
from udgraft.text.analyser import Analyser
from udgraft.text.pipeline import Pipeline
from udgraft.text.reading import read_parallel_side, read_sentences
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import format_sentence, parse_row, read_conllu, write_conllu
from udgraft.treebank.retagging import TagMap, read_tagged_text
from udgraft.treebank.validation import find_problems
from udgraft.workflows.project import read_alignments

ROUND_COUNT = int(os.environ.get("UDGRAFT_FUZZ_ROUNDS", 150))

EDGE_CASE_TOKENS = [
    *"\t\n\r\0 _-.:,;|=#/\\\"'<>[]{}^$+?*0129²٣İß\u0301\xa0\x85\x1c\u2028\ufeff\u200d",
    *("\n\n", "\r\n", "-1", "1-2", "1.1", "999", "9" * 30, "1e999", "nan", "root", "=>"),
]
PLAIN, ENHANCED = (
    (INPUTS / f"{name}.conllu").read_text("utf-8") for name in ("multiword_tokens", "empty_nodes")
)
TREEBANK = PLAIN + ENHANCED
PROSE = "Dr. Kerné a lavar : « C'hoant am eus. » Ha\nneuze ?\n\nỌ̀pọ̀ 3.14, a@b.example… Ya!\n"


def generate_mutations(text, path, round_count=ROUND_COUNT):
    """Write `round_count` mutations of `text` to `path`, and yield `path` after each."""
    for seed in range(round_count):
        generator = random.Random(seed)
        tokens = generator.choice([re.findall(r"\w+|\W", text), text.splitlines(keepends=True)])
        for _ in range(generator.choice([1, 1, 2, 4])):
            index = generator.randrange(len(tokens) + 1)
            replacement = generator.choice(
                [
                    generator.choice(EDGE_CASE_TOKENS),
                    generator.choice(tokens or EDGE_CASE_TOKENS),
                    "",
                ]
            )
            tokens[index : index + generator.randrange(2)] = [replacement]
        data = "".join(tokens).encode()
        path.write_bytes(data[: generator.randrange(len(data) + 1)] if seed % 10 == 0 else data)
        yield path


@pytest.mark.parametrize("text", [PLAIN, ENHANCED], ids=["plain", "enhanced"])
def test_valid_conllu_round_trips_byte_for_byte(text, tmp_path):
    outcomes = set()
    for path in generate_mutations(text, tmp_path / "a.conllu"):
        is_valid = not [*find_problems(path)]
        try:
            written = "".join(map(format_sentence, read_conllu(path))).encode()
        except InputError:
            written = None
        assert not is_valid or written == path.read_bytes()
        outcomes.add((is_valid, written is not None))
    assert outcomes == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize(
    "command",
    [
        "eval gold.conllu a.conllu --lenient",
        "eval a.conllu a.conllu",
        "errors gold.conllu a.conllu",
        "treebank agree gold.conllu a.conllu",
        "treebank stats a.conllu",
        "treebank show a.conllu",
        "treebank morph a.conllu --crop",
        "treebank separate a.conllu --aside /dev/null",
    ],
)
def test_command_succeeds_or_error_names_the_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gold.conllu").write_text(TREEBANK, "utf-8")
    success_count = 0
    for _ in generate_mutations(TREEBANK, tmp_path / "a.conllu", ROUND_COUNT // 5):
        result = run_udgraft(*command.split())
        assert result.exit_code == 0 or ".conllu" in result.stderr
        success_count += result.exit_code == 0
    assert success_count


def test_raw_text_converts_to_valid_conllu(tmp_path):
    for path in generate_mutations(PROSE, tmp_path / "a.txt"):
        try:
            sentences = [*read_sentences(path, "auto", Pipeline())]
        except InputError:
            with pytest.raises(InputError, match=r"NUL|UTF-8"):
                [*read_sentences(path, "text", Pipeline())]
            continue
        for sentence in sentences:
            set_tree(sentence, range(len(sentence.words)), ["dep"] * len(sentence.words))
            for word in sentence.words:
                word.upos = "X"
        write_conllu(tmp_path / "a.conllu", sentences)
        assert [*find_problems(tmp_path / "a.conllu")] == [], path.read_bytes()


def test_edit_scripts_produce_valid_lemma_fields():
    generator, characters = random.Random(0), "abAİıßẞΣςǅé字 -_\u0301\u0323"
    for _ in range(10 * ROUND_COUNT):
        form, lemma, other = (
            "".join(generator.choices(characters, k=generator.randint(1, 6))) for _ in "123"
        )
        if result := apply_edit_script(compute_edit_script(form, lemma), other):
            assert parse_row(f"1\ta\t{result}" + "\t_" * 7).lemma == " ".join(result.split())


def analyse_forms(path):
    analyser = Analyser.load(str(path))
    return [(analyser.analyse(form), analyser.split(form)) for form in ("cats", "ako'y", "a")]


READERS = {
    "parallel.txt": (PROSE, lambda path: read_parallel_side(path, "auto")),
    "slashes.txt": (
        "Les/DT chats/NN ./PU\nUn/DT 1/2/CD\n",
        lambda path: [*read_tagged_text(path)[1]],
    ),
    "angles.txt": ("7 <DT Les> <NN chats> <PU <>\n", lambda path: [*read_tagged_text(path)[1]]),
    "columns.txt": ("Les\tDT\nchats\tNN\n\nUn\tDT\n", lambda path: [*read_tagged_text(path)[1]]),
    "map.tsv": (
        "tag\tupos\nNN\tNOUN\tNumber=Sing\nNN\tPROPN\t_\tparis\n_S\t_\tNumber=Plur\n",
        lambda path: TagMap(path).convert_tag("NN_S", "cats"),
    ),
    "a.links": (
        "0-0 1-1:0.85\n1?0 0p1\n",
        lambda path: read_alignments(
            path, dict.fromkeys((0, 1), SentencePair(["a", "b"], ["c", "d"])), 2
        ),
    ),
    "recipe.toml": (
        (BUNDLED_RECIPES / "tagalog-few-shot.toml").read_text("utf-8"),
        lambda path: load_recipe(str(path)),
    ),
    "a.rules": (
        "version 1\nroots noun = cat dog\ndefine end = .+ '':s\nrule noun end => NOUN Number=Plur\n"
        "word a an=a => DET\ntoken ako'y => ako 'y\n",
        analyse_forms,
    ),
    "a.vec": (
        "2 3\ncat 0.1 -2 3\ndog 1 2e1 3\n",
        lambda path: WordVectors.read_fasttext(path, None),
    ),
    "apertium.txt": (
        "^cats/cat<n><pl>/cat<v># out$ [^] ^x/*x$",
        lambda path: load_lexicon(path, []),
    ),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", READERS)
def test_reader_succeeds_or_raises_input_error(name, tmp_path):
    (text, read), success_count = READERS[name], 0
    if name == "a.rules":
        pytest.importorskip("pyfoma")
    for path in generate_mutations(text, tmp_path / name):
        with suppress(InputError):
            read(path)
            success_count += 1
    assert 0 < success_count < ROUND_COUNT
