import csv
import hashlib
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import udgraft
from support import (
    assert_input_error,
    build_set_options,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.evaluation.scores import METRICS
from udgraft.experiment import graph as graph_module
from udgraft.experiment.design import load_design
from udgraft.experiment.graph import HashedPathGraph
from udgraft.experiment.plan import read_plan, read_stage_record
from udgraft.experiment.planner import plan_experiment
from udgraft.experiment.results import System
from udgraft.io.files import compute_checksum
from udgraft.parser.metadata import read_model_metadata
from udgraft.report.experiment.output import load_results
from udgraft.report.experiment.scores import ScoreIndex, TestSetGroup
from udgraft.runs.loader import BUNDLED_RECIPES
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.graph import StageContext
from udgraft.workflows.runner import group_into_job_arrays

# Irish simulates a language without a treebank: its text is that of its training set.
EXPERIMENT = """
base = '{base}'
[experiment]
languages = ["ga", "br"]
zero_shot = ["ga"]
amounts = [5, 20]
updates = 7
curve_points = 2
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = shutil.copytree(SAMPLE_DATA, tmp_path_factory.mktemp("data") / "data")
    irish = [
        s for path in sorted(directory.glob("ud/UD_Irish*/*.conllu")) for s in read_conllu(path)
    ]
    (directory / "raw/ga.txt").write_text("".join(f"{s.get_comment('text')}\n" for s in irish))
    return directory


@pytest.fixture(scope="module")
def recipe(tiny_recipe, tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.toml"
    path.write_text(EXPERIMENT.format(base=tiny_recipe))
    return path


@pytest.fixture(scope="module")
def finished(recipe, data, tmp_path_factory):
    run = tmp_path_factory.mktemp("experiment") / "run"
    result = run_udgraft("experiment", recipe, "--data", data, "--out", run)
    assert result.exit_code == 0, result.stderr
    return run


@pytest.fixture
def tmp_path(tmp_path):
    """Return a directory without siblings, whose stages a run in it would reuse."""
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("udgraft.cli.experiment.write_and_print_report", lambda run: None)


def read_results(run):
    return load_results(run, read_plan(run))


def plan_stages(recipe, data, run, *overrides):
    design = load_design(str(recipe), overrides, data)
    return plan_experiment(HashedPathGraph(run, offline=True), design).stages


def get_stage_names(recipe, data, run, *overrides):
    return {stage.name for stage in plan_stages(recipe, data, run, *overrides)}


def strip_hashes(stages):
    return {name.rpartition("-")[0] for name in stages}


def find_stage(run, label):
    (directory,) = (run / "stages").glob(f"{label}-*")
    return directory


def test_every_arm_and_amount_takes_the_same_number_of_updates(finished):
    teacher, *students = read_results(finished).runs
    assert teacher.system.arm == "teacher"
    assert [(o.system.arm, o.system.amount) for o in students] == [("baseline", None)] + [
        (arm, amount) for arm in ("self", "unsup", "graft") for amount in (5, 20)
    ]
    assert {run_result.updates for run_result in students} == {7}
    sources = read_model_metadata(find_stage(finished, "student-self-5") / "model").sources
    assert [s.sentences for s in sources if s.name.startswith("synthetic")] == [5, 5]


def test_arms_share_their_stages(finished):
    names = [path.name for path in (finished / "stages").iterdir()]
    for kind, count in {"teacher": 1, "text": 2, "parse": 2, "em": 4, "trees": 6}.items():
        assert sum(name.startswith(f"{kind}-") for name in names) == count


def test_scores_and_curves_are_those_of_udgraft_test(finished, data, tmp_path):
    model = find_stage(finished, "student-graft-20") / "model"
    run_udgraft("test", model, "--data", data, "-o", tmp_path / "scores.json")
    expected = json.loads((tmp_path / "scores.json").read_text())
    teacher, *_, run_result = read_results(finished).runs
    assert len(run_result.counts) == 7
    for name, counts in run_result.counts.items():
        correct, gold, _ = counts[:, METRICS.index("LAS")].sum(axis=0)
        assert 100 * correct / gold == pytest.approx(expected[name]["LAS"]["f1"])
    first, _, last = run_result.curves["Irish-Sample"]
    assert (first.updates, last.updates) == (0, 7)
    assert last.las == pytest.approx(expected["Irish-Sample"]["LAS"]["f1"])
    assert first.uas in [point.uas for point in teacher.curves["Irish-Sample"]]


def test_the_trees_are_those_of_udgraft_augment(finished, recipe, data, tmp_path):
    teacher = find_stage(finished, "teacher") / "model"
    for method in ("unsup", "graft"):
        options = ["--data", data, "--recipe", recipe, "--method", method, "--ranks", 1]
        run_udgraft("augment", "--langs", "br", "--teacher", teacher, *options, "--out", tmp_path)
        synthetic = find_stage(finished, f"trees-{method}-br") / "br.conllu"
        assert synthetic.read_text() == (tmp_path / "br.conllu").read_text()


def test_no_model_trains_on_a_zero_shot_language(finished, data):
    for planned in read_plan(finished).stages:
        if planned.size == "train":
            inputs = read_stage_record(finished, planned.name)["inputs"]
            assert inputs["dev"]
            assert not any("Irish" in name for name in [*inputs["train"], *inputs["dev"]])
    held_out = [p for p in data.glob("ud/UD_Irish*/*.conllu") if "train" not in p.name]
    texts = {s.get_comment("text") for path in held_out for s in read_conllu(path)}
    synthetic = {
        s.get_comment("text")
        for s in read_conllu(find_stage(finished, "trees-self-ga") / "ga.conllu")
    }
    assert len(synthetic) == 20
    assert not synthetic & texts


def test_student_settings_cannot_undo_withholding(recipe, data, tmp_path):
    override = "student.data.withhold=[]"
    assert get_stage_names(recipe, data, tmp_path, override) == get_stage_names(
        recipe, data, tmp_path
    )


def test_a_given_teacher_that_has_seen_the_language_is_rejected(recipe, data, tiny_model, tmp_path):
    result = run_udgraft(
        "experiment", recipe, "--data", data, "--teacher", tiny_model, "--out", tmp_path
    )
    assert_input_error(result, "gold trees of 'ga'", "withholds")


def test_curves_change_no_weight(finished, recipe, data, tmp_path, no_report):
    options = build_set_options(experiment__curve_points=0, experiment__arms='["teacher"]')
    run_udgraft("experiment", recipe, "--data", data, *options, "--out", tmp_path)
    assert not read_results(tmp_path).runs[0].curves
    assert (
        compute_max_weight_difference(
            *(find_stage(run, "teacher") / "model" for run in (finished, tmp_path))
        )
        == 0
    )


@pytest.mark.parametrize(
    ("change", "rerun"),
    [
        ("machine.checkpoint_minutes=1", set()),
        ("experiment.amounts=[5, 10, 20]", {"student", "scores"}),
        ("student.training.head_rate=0.02", {"student", "scores"}),
        ("experiment.other_words=10", {"tests", "scores", "coverage"}),
        ("augment.bigram_weight=1", {"trees", "student", "scores", "coverage"}),
        ("em.iterations=2", {"em", "trees", "student", "scores", "coverage"}),
        ("projection.sources=1", {"alignment", "em", "trees", "student", "scores", "coverage"}),
    ],
)
def test_a_changed_setting_reruns_only_dependent_stages(finished, recipe, data, change, rerun):
    new = get_stage_names(recipe, data, finished, change) - get_stage_names(recipe, data, finished)
    assert {name.partition("-")[0] for name in new} == rerun
    if change.startswith(("augment", "projection")):
        assert not any(arm in name for name in new for arm in ("self", "unsup", "baseline"))


def test_changed_text_reruns_only_its_language_and_moved_data_nothing(
    finished, recipe, data, tmp_path
):
    moved = shutil.copytree(data, tmp_path / "moved")
    before = get_stage_names(recipe, data, finished)
    assert get_stage_names(recipe, moved, finished) == before
    with (moved / "raw/br.txt").open("a") as text:
        text.write("Ul linenn nevez eo hemañ.\n")
    new = get_stage_names(recipe, moved, finished) - before
    assert "text-br-seed1" in strip_hashes(new)
    assert not any(name.startswith("teacher") or "-ga-" in name for name in new)


def test_a_run_interrupted_in_every_stage_repeats_no_finished_stage(
    finished, recipe, data, tmp_path, monkeypatch, no_report
):
    """Each stage is interrupted once, when its work is on disk but not yet recorded."""
    options = build_set_options(experiment__arms='["graft"]', experiment__amounts="[20]")
    arguments = ["experiment", recipe, "--data", data, *options, "--out", tmp_path]
    attempts, write_json = [], graph_module.write_json

    def interrupt_once(path, value):
        if path.name == "done.json":
            attempts.append(path)
            if attempts.count(path) == 1:
                raise KeyboardInterrupt
        write_json(path, value)

    monkeypatch.setattr(graph_module, "write_json", interrupt_once)
    assert run_udgraft(*arguments).exit_code
    status = run_udgraft("status", tmp_path).stdout
    assert "1 stopped" in status
    assert_input_error(run_udgraft("report", tmp_path), "are not done")
    while run_udgraft(*arguments).exit_code:
        assert len(attempts) < 100
    assert len(attempts) == 2 * len(read_plan(tmp_path).stages)
    resumed, theirs = read_results(tmp_path).runs[-1], read_results(finished).runs[-1]
    assert resumed.curves == theirs.curves
    assert all(np.array_equal(resumed.counts[name], theirs.counts[name]) for name in theirs.counts)


def test_from_the_encoder_the_baseline_is_the_teacher_and_step_counts_match(
    recipe, data, tmp_path, no_report
):
    options = build_set_options(
        student="{start='encoder'}",
        experiment="{languages=['ga', 'br'], arms=['baseline', 'self'], alone=['br']}",
        experiment__seeds=[1, 2],
    )
    assert (
        run_udgraft("experiment", recipe, "--data", data, *options, "--out", tmp_path).exit_code
        == 0
    )
    runs = read_results(tmp_path).runs
    assert {(o.system.arm, o.system.alone) for o in runs} == {
        ("baseline", None), ("self", None), ("self", "br"),
    }  # fmt: skip
    assert len({(run_result.seed, run_result.updates) for run_result in runs}) == 2
    assert not [*(tmp_path / "stages").glob("student-baseline*")]
    alone = read_model_metadata(find_stage(tmp_path, "student-self-20-br-seed2") / "model").sources
    assert [s.name for s in alone if "synthetic" in s.name] == ["synthetic br.conllu"]


def test_cross_validation_scores_each_sentence_once_by_a_model_that_never_saw_it(
    recipe, data, tmp_path
):
    folded = "{cross_validate=['Irish-Sample'], folds=3, arms=['baseline'], input='text'}"
    options = [*build_set_options(experiment=folded), "--data", data, "--out", tmp_path]
    result = run_udgraft("experiment", recipe, *options)
    assert result.exit_code == 0, result.stderr
    results = read_results(tmp_path)
    (test_set,) = results.test_sets
    all_sentences = [s.forms for p in data.glob("ud/UD_Irish*/*.conllu") for s in read_conllu(p)]
    assert sorted(s.forms for s in read_conllu(test_set.gold)) == sorted(all_sentences)
    assert sum(test_set.fold_sizes) == 55
    for run_result in results.runs:
        assert len(run_result.parses["Irish-Sample"]) == 3
        words = run_result.counts["Irish-Sample"][:, METRICS.index("Words"), 1]
        assert words.tolist() == [len(s.words) for s in read_conllu(test_set.gold)]
    for fold, size in enumerate(test_set.fold_sizes, 1):
        sources = read_model_metadata(
            find_stage(tmp_path, f"student-baseline-fold{fold}") / "model"
        ).sources
        assert [s.sentences for s in sources if s.language == "ga"] == [55 - size]


def test_an_arm_can_use_another_arm_as_its_teacher(recipe, data, tmp_path):
    arms = ["experiment.arms=['again']", "experiment.amounts=[]", "arms.again.teacher='self'"]
    stages = plan_stages(recipe, data, tmp_path, *arms)
    needs = {stage.name.rpartition("-")[0]: strip_hashes(stage.needs) for stage in stages}
    assert (
        "student-self-20-seed1" in needs["trees-graft-br-seed1"] & needs["student-again-20-seed1"]
    )


def test_job_arrays_wait_for_all_that_their_stages_need(finished):
    stages = read_plan(finished).stages
    for done in (0, 9, len(stages) - 1):
        left, arrays = stages[done:], group_into_job_arrays(stages[done:])
        assert sorted(s.name for array, _ in arrays for s in array) == sorted(s.name for s in left)
        for position, (array, after) in enumerate(arrays):
            ready = stages[:done] + [s for earlier in after for s in arrays[earlier][0]]
            assert all(earlier < position for earlier in after)
            assert {need for s in array for need in s.needs} <= {s.name for s in ready}


def test_a_dry_run_lists_the_stages_and_writes_nothing(finished, recipe, data, tmp_path):
    listed = run_udgraft(
        "experiment", recipe, "--data", data, "--dry-run", "--out", tmp_path / "run"
    )
    assert all(stage.name in listed.stdout for stage in read_plan(finished).stages)
    assert "TFLOP" in listed.stdout
    assert re.search(r"GPU-hours.*: [\d.]+\nDisk space.*: [\d.]+ GB", listed.stdout)
    assert not (tmp_path / "run").exists()
    again = run_udgraft("experiment", recipe, "--data", data, "--dry-run", "--out", finished)
    assert "0 stages to run" in again.stdout


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("model.layers=4", "the encoder has 3"),
        ("student.training.frozen_layers=4", "the encoder has 3"),
        ("model.encoder=/no/encoder", "cannot be opened"),
    ],
)
def test_a_dry_run_checks_the_encoder(recipe, data, tmp_path, change, phrase):
    options = ["--data", data, "--dry-run", "--set", change, "--out", tmp_path]
    assert_input_error(run_udgraft("experiment", recipe, *options), phrase)


def test_a_language_without_a_test_set_is_reported(recipe, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("UD_Breton*"))
    arguments = ["experiment", recipe, "--data", copy, "--langs=br", "--dry-run"]
    assert "Breton has no test set" in run_udgraft(*arguments).stderr
    result = run_udgraft(*arguments, "--set=experiment.other_words=0")
    assert_input_error(result, "no test set for Breton", "other_words = 0")


def test_the_teacher_arm_scores_each_language_with_its_own_teacher(
    recipe, tiny_recipe, data, tmp_path, monkeypatch, no_report
):
    encoders = [shutil.copytree(tiny_recipe.with_name("encoder"), tmp_path / n) for n in "ab"]
    weights = load_file(path := encoders[1] / "model.safetensors")
    save_file({name: value[::-1].copy() for name, value in weights.items()}, path)
    monkeypatch.setattr(
        "udgraft.workflows.text_stages.select_encoder",
        lambda candidates, name, *arguments, **options: candidates[name == "Breton"],
    )
    options = build_set_options(
        model__encoder="auto",
        model__auto_encoders=[*map(str, encoders)],
        training__epochs=1,
        experiment="{languages=['ga', 'br'], arms=['teacher'], other_words=0, curve_points=1}",
    )
    run_udgraft("experiment", recipe, "--data", data, *options, "--out", tmp_path / "run")
    results = read_results(tmp_path / "run")
    (run_result,) = results.runs
    for test_set in results.test_sets:
        label = "teacher-2" if test_set.language.code == "br" else "teacher-seed1"
        parser = udgraft.load(find_stage(tmp_path / "run", label) / "model", precision="fp32")
        parsed = parser.parse(read_conllu(test_set.gold))
        assert udgraft.score(run_result.parses[test_set.name][0], parsed)["LAS"].f1 == 100
        las = udgraft.score(test_set.gold, parsed)["LAS"].f1
        assert run_result.curves[test_set.name][-1].las == pytest.approx(las)


def test_planning_checksums_each_file_once(recipe, data, tmp_path, monkeypatch):
    read, digest = Counter(), hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, name: read.update([file.name]) or digest(file, name)
    )
    changes = ["experiment.seeds=[1,2]", "adapt.subwords=500", "pipeline.segmenter=punkt"]
    plan_stages(recipe, data, tmp_path, *changes)
    assert read[str(data / "raw/br.txt")] == max(read.values()) == 1


def test_the_report_needs_neither_data_nor_models(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "copy", ignore=shutil.ignore_patterns("model"))
    plan = json.loads((copy / "plan.json").read_text())
    plan["design"]["data"] = "/nowhere"
    (copy / "plan.json").write_text(json.dumps(plan))
    assert run_udgraft("report", copy).exit_code == 0
    for table in (finished / "report/tables").glob("*.csv"):
        assert [*csv.reader(table.open())]
        assert table.read_text() == (copy / "report/tables" / table.name).read_text()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("experiment.arms=['grafted']", "no arm is called grafted"),
        ("experiment.alone=['yo']", "Yoruba is not among"),
        ("experiment.languages=['cy']", "no raw text for Welsh"),
        ("experiment.cross_validate=['Irish-IDT']", "no treebank is called Irish-IDT"),
        ("experiment.cross_validate=['Irish-Sample']", "declared zero-shot"),
        ("arms.graft.teacher='graft'", "its own teacher"),
        ("arms.graft.set.training.epoch=1", "training.epoch: no such setting"),
        ("arms.graft.set.experiment.seeds=[2]", "the same for all arms"),
        ("experiment.skip=[['eagre']]", "no level eagre"),
        ("arms.graft.set.seed=2", "the same for all arms"),
        ("arms.graft.set.experiment=3", "experiment: Input should be"),
        ("student.training.epochs=8", "7 updates are too few"),
        ("experiment.zero_shot=['Irsh']", "is not a language code"),
        ("experiment.test_sets=['French-Sample']", "no test set of the languages"),
        ("arms.graft={teacher='self', set.data.withhold=['fr']}", "its teacher self does not"),
        ("arms.graft.predictions={Irish-Sample='x'}", "other_words = 0"),
        ("arms.graft.student=['folds']", "no folds"),
    ],
)
def test_an_invalid_setting_is_rejected_before_anything_runs(
    recipe, data, tmp_path, change, phrase
):
    result = run_udgraft(
        "experiment", recipe, "--data", data, "--set", change, "--out", tmp_path / "run"
    )
    assert_input_error(result, phrase)
    assert not (tmp_path / "run").exists()


def test_another_recipes_run_is_not_overwritten(finished, tiny_recipe, data):
    result = run_udgraft(
        "experiment", tiny_recipe, "--langs", "br", "--data", data, "--out", finished
    )
    assert_input_error(result, "holds a run of `udgraft experiment` with the recipe small")


def test_a_teacher_selected_on_a_withheld_dev_set_is_rejected(recipe, data, tmp_path):
    train, dev = (next(data.glob(f"ud/*/{name}.conllu")) for name in ("fr*-train", "ga*-dev"))
    run_udgraft("train", "--recipe", recipe, "--train", train, "--dev", dev, "--out", tmp_path)
    options = ["--data", data, "--teacher", tmp_path / "model", "--dry-run"]
    assert_input_error(run_udgraft("experiment", recipe, *options), "selected on a dev set of 'ga'")


def test_arm_overrides_preserve_the_built_in_definition(recipe, data):
    changes = ["experiment.arms=['baseline', 'unsup', 'mine']", "experiment.cross_validate=['x']"]
    changes += [f"arms.{name}.set.em.iterations=2" for name in ("baseline", "unsup", "mine")]
    arms = load_design(str(recipe), changes, data).arms
    assert arms["baseline"].student == ["folds"]
    assert arms["unsup"].student == arms["mine"].student == ["synthetic", "folds"]
    assert (arms["unsup"].recipe.augment.method, arms["unsup"].recipe.em.iterations) == ("unsup", 2)


def test_the_baseline_has_source_words_in_place_of_trees(recipe, data, tmp_path):
    words = {
        planned.name.split("-")[1]: planned.load_stage().sources.train[0].max_words
        for planned in plan_stages(recipe, data, tmp_path, "student.data.words_per_treebank=100")
        if planned.name.startswith("student")
    }
    assert words == {"baseline": 100 + 2 * 20 * 18 // 3, "self": 100, "unsup": 100, "graft": 100}


def test_no_fold_trains_on_a_copy_of_its_test_sentences(recipe, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(*(next(copy.glob(f"ud/*/fr*-{part}.conllu")) for part in ("train", "dev")))
    changes = ["experiment.cross_validate=['French-Sample']", "experiment.arms=['baseline']"]
    test_sets_stage = plan_stages(recipe, copy, tmp_path, *changes)[0].load_stage()
    test_sets_stage.run(StageContext(tmp_path / "folds", SINGLE_PROCESS))
    folds = [*tmp_path.glob("folds/fold-*")]
    assert len(folds) == 10
    for fold in folds:
        test, train = ({(*s.forms,) for s in read_conllu(p)} for p in sorted(fold.iterdir()))
        assert train
        assert not train & test


def test_a_model_that_is_trained_again_is_scored_again(finished, recipe, data, tmp_path, no_report):
    run = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(find_stage(run, "student-self-5"))
    log = run_udgraft("experiment", recipe, "--data", data, "--out", run).stderr
    repeated = strip_hashes(re.findall(r"Stage \d+ of \d+: (.*)", log))
    assert repeated == {"student-self-5-seed1", "scores-student-self-5-seed1"}


@pytest.mark.parametrize("start", ["teacher", "encoder"])
def test_augment_and_experiment_train_the_same_student(tiny_recipe, tmp_path, no_report, start):
    options = ["--langs=br", "--data", SAMPLE_DATA]
    options += build_set_options(
        seed=3,
        training__epochs=1,
        adapt__subwords=500,
        student__start=start,
        pipeline__segmenter="punkt",
        experiment="{arms=['graft'], updates='epochs', curve_points=0}",
    )
    augment = ["augment", "--recipe", tiny_recipe, "--student", "--ranks=1"]
    for command in (augment, ["experiment", tiny_recipe]):
        result = run_udgraft(*command, *options, "--out", tmp_path / command[0])
        assert result.exit_code == 0, result.stderr
    student = find_stage(tmp_path / "experiment", "student") / "model"
    assert (student / "pipeline/pipeline.json").exists()
    assert compute_checksum(student) == compute_checksum(tmp_path / "augment/student/model")


def test_changed_encoder_files_give_new_training_stages(recipe, tiny_recipe, data, tmp_path):
    encoder = shutil.copytree(tiny_recipe.with_name("encoder"), tmp_path / "encoder")
    before = get_stage_names(recipe, data, tmp_path, f"model.encoder={encoder}")
    with (encoder / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    unchanged = before & get_stage_names(recipe, data, tmp_path, f"model.encoder={encoder}")
    assert {name.partition("-")[0] for name in unchanged} == {"tests", "text", "alignment"}


@pytest.mark.parametrize(
    ("file_name", "split", "phrase"),
    [("gle_mine-ud-train.conllu", "train", "withh"), ("mine.conllu", "test", "trained on")],
)
def test_a_teacher_that_trained_on_renamed_gold_trees_is_rejected(
    recipe, data, tmp_path, file_name, split, phrase
):
    train = shutil.copy(next(data.glob(f"ud/*/ga*-{split}.conllu")), tmp_path / file_name)
    run_udgraft("train", "--recipe", recipe, "--train", train, "--out", tmp_path / "teacher")
    options = ["--data", data, "--teacher", tmp_path / "teacher/model", "--dry-run"]
    assert_input_error(run_udgraft("experiment", recipe, *options), phrase)


def test_udgraft_compare_reads_an_experiments_directories(finished):
    directories = [
        find_stage(finished, name)
        for name in ("tests", "scores-teacher", "scores-student-graft-20")
    ]
    assert "irish-sample" in run_udgraft("compare", *directories).stdout


GRID = """
base = '{base}'
[experiment]
languages = ["fr"]
arms = ["perfect", "grid"]
skip = [["eager", "stanza"]]
other_words = 0
[grid]
parser = {{ graph = {{}}, eager.model.parser = "arc-eager" }}
terms = {{ plain = {{}}, stanza.model = {{ stanza_terms = true, upos_input = "gold" }} }}
[arms.perfect]
predictions = {{ French-Sample = '{gold}' }}
factors = {{ parser = "other" }}
"""


def test_a_grid_regression_includes_external_predictions(tiny_recipe, tmp_path):
    gold = next(SAMPLE_DATA.glob("ud/*/fr*-test.conllu"))
    (tmp_path / "grid.toml").write_text(GRID.format(base=tiny_recipe, gold=gold))
    result = run_udgraft("experiment", tmp_path / "grid.toml", "--out", tmp_path / "run")
    assert result.exit_code == 0, result.stderr
    results = read_results(tmp_path / "run")
    arms = [run_result.system.arm for run_result in results.runs]
    assert arms == ["perfect", "graph+plain", "graph+stanza", "eager+plain"]
    correct, words, _ = results.runs[0].counts["French-Sample"][:, METRICS.index("LAS")].T
    assert correct.tolist() == words.tolist()
    tags = [
        run_result.counts["French-Sample"][:, METRICS.index("UPOS")] for run_result in results.runs
    ]
    assert [counts.any() for counts in tags] == [True, True, False, True]
    # Four systems fit four terms exactly, so each is a difference from the first system.
    first = ScoreIndex(results).get_mean(
        System("graph+plain"), TestSetGroup("", ("French-Sample",)), "LAS"
    )
    with (tmp_path / "run/report/tables/regression.csv").open(encoding="utf-8-sig") as table:
        gains = {row["Level"]: row["LAS"] for row in csv.DictReader(table)}
    assert float(gains["other"]) == pytest.approx(100 - first, abs=0.01)


def test_predictions_with_invalid_trees_are_scored(tiny_recipe, real_data, tmp_path):
    (theirs,) = real_data.glob("thai/predictions/tud-transition-eager*")
    (tmp_path / "data/ud/UD_Thai-TUD").mkdir(parents=True)
    for part in ("train", "test"):
        link = tmp_path / f"data/ud/UD_Thai-TUD/th_tud-ud-{part}.conllu"
        link.symlink_to(real_data / "thai/tud-gold-test.conllu")
    options = build_set_options(
        experiment="{languages=['th'], arms=['teacher', 'theirs'], other_words=0, curve_points=0}",
        arms__theirs__predictions=f"{{Thai-TUD='{theirs}'}}",
        data__words_per_treebank=100,
    )
    result = run_udgraft(
        "experiment", tiny_recipe, "--data", tmp_path / "data", *options, "--out", tmp_path / "run"
    )
    assert "to 87.0" in result.stdout


# `distill` and `refine` are the recipes of those commands, and define no experiment.
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in BUNDLED_RECIPES.glob("*.toml")} - {"distill", "refine"})
)
def test_every_bundled_recipe_can_be_planned(name, real_data, tmp_path):
    design = load_design(name, ["experiment.other_words=0"], real_data)
    plan = plan_experiment(HashedPathGraph(tmp_path, offline=True), design)
    assert {run.system.arm for run in plan.trials} >= {*design.compared}
