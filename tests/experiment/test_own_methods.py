"""Arms with a user's evidence source or treebanks, and stages that experiments share."""

import re
import shutil

import pytest

import udgraft
from manual import DOCS
from support import assert_input_error, make_sentence, run_udgraft
from udgraft.augment.custom_evidence import EvidenceReference
from udgraft.data.directory import SAMPLE_DATA
from udgraft.experiment.plan import read_plan
from udgraft.parser.metadata import read_model_metadata
from udgraft.report.experiment.output import load_results
from udgraft.treebank.annotation import set_tree
from udgraft.treebank.conllu import read_conllu, write_conllu

BRETON_TEST = SAMPLE_DATA / "ud/UD_Breton-Sample/br_sample-ud-test.conllu"
IRISH_TRAIN = SAMPLE_DATA / "ud/UD_Irish-Sample/ga_sample-ud-train.conllu"
RECIPE = """
base = '{base}'
training = {{ epochs = 1, frozen_layers = 2 }}
augment = {{ method = "self", sentences = 10 }}

[experiment]
languages = ["br"]
arms = ["self", "distance", "chain", "mine"]
reference = "chain"
updates = 2
curve_points = 0
other_words = 0

[arms]
distance.evidence = {{ python_file = "tag_distance.py", class_name = "TagDistance", weight = 9 }}
chain.evidence = {{ python_file = "chain.py", class_name = "Chain", options.penalty = 500 }}
mine.treebanks.Breton = "mine.conllu"
"""
CHAIN_SOURCE = """
import numpy as np

class Chain:
    def __init__(self, sentences, language, penalty):
        assert language == "br" and all(word.head is not None for word in sentences[0])
        self.penalty = penalty

    def score_arcs(self, sentence):
        return self.penalty * np.eye(len(sentence), len(sentence) + 1)
"""


@pytest.fixture(scope="module", autouse=True)
def _skip_reports():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("udgraft.cli.experiment.write_and_print_report", lambda run: None)
        yield


@pytest.fixture(scope="module")
def recipe(tiny_recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recipe")
    shutil.copy(DOCS / "tag_distance.py", directory)
    (directory / "chain.py").write_text(CHAIN_SOURCE)
    trees = [*map(make_sentence, (SAMPLE_DATA / "raw/br.txt").read_text("utf-8").splitlines())]
    for tree in trees:
        set_tree(tree, range(len(tree)), ["dep"] * len(tree))
    write_conllu(directory / "mine.conllu", [next(read_conllu(BRETON_TEST)), *trees])
    (directory / "own.toml").write_text(RECIPE.format(base=tiny_recipe))
    return directory / "own.toml"


def run_experiment(recipe, out, *arguments):
    options = ["--data", SAMPLE_DATA, "--trust-code", "--out", out]
    return run_udgraft("experiment", recipe, *options, *arguments)


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    run = tmp_path_factory.mktemp("out") / "first"
    result = run_experiment(recipe, run)
    assert result.exit_code == 0, result.stderr
    assert "dropped 1 sentence for overlap" in result.stderr
    return run


def find_stage(run, label):
    (directory,) = (run / "stages").glob(f"{label}-*")
    return directory


def list_executed_stages(result):
    assert result.exit_code == 0, result.stderr
    return re.findall(r"Stage \d+ of \d+: (.*)-\w+", result.stderr)


def test_own_arms_are_compared_at_equal_updates(finished):
    results = load_results(finished, read_plan(finished))
    assert results.reference.arm == "chain"
    methods = {run.system.method: run.updates for run in results.runs}
    assert methods == dict.fromkeys(["self", "self+TagDistance", "self+Chain", "given"], 2)
    trees = {treebank.arm: [*read_conllu(treebank.path)] for treebank in results.synthetic}
    heads = {arm: [[word.head for word in tree] for tree in trees[arm]] for arm in trees}
    assert heads["chain"] == [[*range(len(tree))] for tree in trees["self"]]
    assert heads["distance"] != heads["self"]
    assert [tree.is_synthetic for tree in trees["mine"]] == 10 * [True]
    assert next(read_conllu(BRETON_TEST)).forms not in [tree.forms for tree in trees["mine"]]
    sources = read_model_metadata(find_stage(finished, "student-mine") / "model").sources
    assert sources[-1].words == sum(map(len, trees["mine"]))


def test_code_runs_only_when_trusted_and_is_not_in_the_model(finished, recipe, tmp_path):
    result = run_udgraft("experiment", recipe, "--data", SAMPLE_DATA, "--dry-run")
    assert_input_error(result, "tag_distance.py", "--trust-code")
    files = find_stage(finished, "student-distance").rglob("model/**/*.*")
    assert not [path for path in files if b"tag_distance" in path.read_bytes()]


def test_edited_code_reruns_only_its_arm(finished, recipe, tmp_path):
    directory = shutil.copytree(recipe.parent, tmp_path / "recipe")
    (directory / "chain.py").write_text(f"{CHAIN_SOURCE}\n# edited")
    listing = run_experiment(directory / recipe.name, finished, "--dry-run").stdout
    assert re.findall(r"^(\w+)\S* .* s$", listing, re.MULTILINE)[:3] == [
        "trees",
        "student",
        "scores",
    ]
    assert "3 stages to run" in listing


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Chain:", "class Chain", "line 4: invalid Python"),
        ("score_arcs", "score", "no class Chain with a method score_arcs"),
        (", penalty)", ")", "unexpected keyword argument 'penalty'"),
        (" + 1", "", r"shape \(2, 2\); expected \(2, 3\)"),
        ("self.penalty *", "np.nan *", "returned NaN"),
    ],
)
def test_invalid_evidence_source_is_rejected(tmp_path, old, new, message):
    (path := tmp_path / "chain.py").write_text(CHAIN_SOURCE.replace(old, new))
    evidence = EvidenceReference(path=path, class_name="Chain", weight=1, options={"penalty": 1})
    sentence = make_sentence("a b", [0, 1])
    with pytest.raises(udgraft.InputError, match=message):
        evidence.create_scorer([sentence], "br")(sentence)


def test_gold_trees_are_rejected_as_an_arms_treebank(recipe, tmp_path):
    options = ["--langs=ga", "--zero-shot=ga", "--set=experiment.arms=['mine']"]
    options.append("--set=experiment.reference=mine")
    assert_input_error(run_experiment(recipe, tmp_path / "run", *options), "no file for Irish")
    options.append(f"--set=arms.mine.treebanks.ga='{IRISH_TRAIN}'")
    assert_input_error(run_experiment(recipe, tmp_path / "run", *options), "is not synthetic")


def test_student_links_its_teachers_frozen_layers(finished):
    teacher, student = (find_stage(finished, n) / "model" for n in ("teacher", "student-self"))
    shards = sorted((teacher / "encoder").glob("*.safetensors"))
    is_linked = [path.samefile(student / "encoder" / path.name) for path in shards]
    assert is_linked == [True, True, True, False]


def test_another_recipe_reuses_finished_stages(finished, recipe):
    run = finished.with_name("second")
    options = ["--set=name=other", "--set=experiment.arms=['self']", "--set=experiment.updates=3"]
    assert_input_error(run_experiment(recipe, run, *options), "chain is not in experiment.arms")
    options.append("--set=experiment.reference=self")
    listing = run_experiment(recipe, run, *options, "--dry-run").stdout
    assert re.search("^teacher.*done in another run", listing, re.MULTILINE)
    assert not run.exists()
    expected = ["student-self-10-seed1", "scores-student-self-10-seed1", "coverage"]
    assert list_executed_stages(run_experiment(recipe, run, *options)) == expected
    shutil.rmtree(find_stage(run, "text"))
    assert list_executed_stages(run_experiment(recipe, run, *options)) == ["text-br-seed1"]


def test_modified_stage_and_its_dependents_are_not_reused(finished, recipe, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "first")
    assert "0 stages to run" in run_experiment(recipe, tmp_path / "second", "--dry-run").stdout
    (find_stage(copy, "trees-self") / "br.conllu").write_text("")
    assert "3 stages to run" in run_experiment(recipe, tmp_path / "second", "--dry-run").stdout
