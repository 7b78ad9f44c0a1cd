import hashlib
import re
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from support import (
    INPUTS,
    assert_input_error,
    assert_valid_ud,
    build_set_options,
    compute_max_weight_difference,
    run_udgraft,
)
from udgraft.data.directory import SAMPLE_DATA
from udgraft.errors import InputError
from udgraft.io.files import compute_checksum, read_json
from udgraft.io.locking import hold_lease
from udgraft.parser.encoder import Encoder
from udgraft.parser.metadata import read_model_metadata
from udgraft.runs.recipe import Recipe
from udgraft.treebank.conllu import read_conllu
from udgraft.workflows.runner import StageRunner
from udgraft.workflows.treebank_stages import TreesStage


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(SAMPLE_DATA, tmp_path / "my data")


@pytest.fixture
def run_augment(tiny_recipe, tiny_model, data, tmp_path):
    def run(*arguments, langs="br", teacher=("--teacher", tiny_model)):
        options = ["--recipe", tiny_recipe, "--data", data, "--out", tmp_path / "out", "--ranks=1"]
        return run_udgraft("augment", "--langs", langs, *teacher, *options, *arguments)

    return run


def get_skipped_stages(result):
    assert result.exit_code == 0, result.stderr
    return set(re.findall(r"Already done: (.*)\.", result.stderr))


def test_augment_runs_all_stages_on_the_sample_and_skips_them_on_resume(run_augment, tmp_path):
    arguments = ("--data", SAMPLE_DATA, "--student")
    result = run_augment(*arguments, langs="Breton, TGL,yo,br", teacher=())
    out = tmp_path / "out"
    assert get_skipped_stages(result) == set()
    assert "bundled sample" in result.stderr.splitlines()[0]
    assert "bundled sample" in (out / "report.html").read_text("utf-8")
    assert_valid_ud(*(out / f"{code}.conllu" for code in ("br", "tl", "yo")))
    trained_on = {s.name: s.sentences for s in read_model_metadata(out / "student/model").sources}
    assert trained_on["synthetic yo.conllu"] == 20
    assert run_augment(*arguments, langs="br,tl,yo", teacher=()).stderr.count("Already done") == 17


@pytest.mark.parametrize("method", ["self", "unsup", "graft"])
def test_each_method_writes_valid_marked_trees(run_augment, tiny_model, tmp_path, method):
    get_skipped_stages(run_augment("--method", method, "--set=augment.projection_weight=0"))
    synthetic, reparsed = tmp_path / "out/br.conllu", tmp_path / "reparsed.conllu"
    assert_valid_ud(synthetic)
    run_udgraft("parse", tiny_model, synthetic, "--precision=fp32", "-o", reparsed)
    changed_head_count = 0
    for sentence, teacher_sentence in zip(
        read_conllu(synthetic), read_conllu(reparsed), strict=True
    ):
        assert sentence.get_comment("synthetic") == method
        for word, old in zip(sentence.words, teacher_sentence.words, strict=True):
            assert (word.head == 0) == (word.deprel == "root")
            assert (word.lemma, word.upos, word.feats) == (old.lemma, old.upos, old.feats)
            assert int(word.get_misc("TeacherHead") or word.head) == old.head
            if word.head == old.head or (method == "unsup" and word.head and old.head):
                assert word.deprel == old.deprel
            changed_head_count += word.head != old.head
    assert bool(changed_head_count) == (method != "self")


def test_a_changed_setting_reruns_only_dependent_stages(run_augment, tmp_path):
    get_skipped_stages(run_augment())
    first = (tmp_path / "out/br.conllu").read_bytes()
    assert get_skipped_stages(run_augment("--method=unsup")) == {"br text", "br parse"}
    assert get_skipped_stages(run_augment("--method=unsup", "--set=augment.bigram_weight=1")) >= {
        "br EM"
    }
    (tmp_path / "out/work/br/parsed.conllu").unlink()
    assert get_skipped_stages(run_augment()) == {"br text", "br alignment"}
    assert (tmp_path / "out/br.conllu").read_bytes() == first


def test_augment_rejects_modified_or_untracked_outputs(run_augment, tmp_path):
    get_skipped_stages(run_augment())
    treebank = tmp_path / "out/br.conllu"
    corrected = treebank.read_text("utf-8").replace("# synthetic", "# checked\n# synthetic", 1)
    treebank.write_text(corrected, "utf-8")
    assert_input_error(run_augment("--sentences=5"), "br.conllu", "edited")
    assert treebank.read_text("utf-8") == corrected
    (tmp_path / "out/tl.conllu").write_text("mine")
    assert_input_error(run_augment(langs="tl"), "tl.conllu", "not recorded as an output")


def test_trained_models_are_archived_and_never_deleted(run_augment, tmp_path):
    student = tmp_path / "out/student/model"
    get_skipped_stages(run_augment("--student", teacher=()))
    first = compute_checksum(student)
    assert_input_error(
        run_augment("--set=training.epochs=1", teacher=()), "teacher", "training.epochs"
    )
    assert_input_error(
        run_augment("--student", teacher=("--teacher", student)), "would be replaced"
    )
    assert get_skipped_stages(run_augment("--student", "--sentences=5", teacher=())) >= {"model"}
    assert (
        compute_checksum(student.with_name("previous-model")) == first != compute_checksum(student)
    )


def test_test_sentences_are_dropped_and_counted(run_augment, data, tmp_path):
    leaked = [s.get_comment("text") for s in read_conllu(next(data.glob("ud/*/ga_*-test.conllu")))]
    lines = [line.upper() for line in leaked] + [f"Tá {index} madra ann." for index in range(30)]
    (data / "raw/gle.txt").write_text("\n".join(lines), "utf-8")
    assert "5 overlap a dev or test sentence" in run_augment(langs="ga").stderr
    for path in (tmp_path / "out").rglob("*.conllu"):
        assert all("madra" in sentence.forms for sentence in read_conllu(path))


def test_graft_selects_parallel_sentences_before_raw_text(run_augment, tmp_path):
    get_skipped_stages(run_augment("--sentences=50"))
    assert_valid_ud(tmp_path / "out/br.conllu")
    synthetic = [*read_conllu(tmp_path / "out/br.conllu")]
    assert [bool(sentence.get_comment("text_fr")) for sentence in synthetic] == [True] * 30 + [
        False
    ] * 20
    assert len({sentence.get_comment("text") for sentence in synthetic}) == 50
    assert not any(sentence.get_comment("links_fr") is not None for sentence in synthetic)


def test_parallel_text_is_filtered_and_stays_line_aligned(run_augment, data, tmp_path):
    leaked = next(read_conllu(next(data.glob("ud/*/ga_*-test.conllu")))).get_comment("text")
    pairs = [(f"Tá {index} madra ann.", f"There are {index} dogs.") for index in range(9)]
    pairs[2:2] = [(leaked, "A leak."), ("", "Nothing opposite."), ("Gan aistriúchán é seo.", " ")]
    (data / "raw/ga.txt").write_text("Tá cat ann.\nTá bó ann.", "utf-8")
    for code, lines in zip(("gle", "EN"), zip(*pairs, strict=True), strict=True):
        (data / f"parallel/my dogs.{code}.txt").write_text("\r\n".join(lines), "utf-8-sig")
    (data / "parallel/my dogs.zu.txt").write_text("Unused: the teacher has English, not Zulu.")
    result = run_augment("--sentences=9", langs="ga")
    assert "1 overlap a dev or test sentence, 2 have a blank" in result.stderr
    synthetic = read_conllu(tmp_path / "out/ga.conllu")
    assert {(s.get_comment("text"), s.get_comment("text_en")) for s in synthetic} == {
        *pairs[:2],
        *pairs[5:],
    }


def test_parallel_files_of_unequal_length_are_rejected_before_training(run_augment, data, tmp_path):
    with (data / "parallel/sample-br-fr.fr.txt").open("a") as file:
        file.write("Une ligne de trop.\n")
    assert_input_error(run_augment(teacher=()), "fr.txt", "has 31", "br.txt has 30")
    assert not (tmp_path / "out/teacher").exists()


def test_a_language_without_text_is_rejected_before_training(run_augment, data, tmp_path):
    assert_input_error(run_augment(langs="br,cy", teacher=()), "cy.txt", "no raw text for Welsh")
    (data / "raw/cy.txt").write_text("\n")
    assert_input_error(run_augment(langs="br,cy", teacher=()), "cy.txt", "0 usable sentences")
    assert not (tmp_path / "out/teacher").exists()


def test_an_unlisted_language_works_without_ud_and_its_text_is_escaped(run_augment, data, tmp_path):
    shutil.rmtree(data / "ud")
    lines = [f"<script>alert({index})</script> &amp;" for index in range(9)]
    (data / "raw/my-dialect.txt").write_text("\n".join(lines))
    assert "enough for 8 trees, not 20" in run_augment(langs="my-dialect").stderr
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;alert" in page
    assert "log-likelihood of the bigram model" in page


def test_the_data_directorys_encoder_is_used_and_may_move(run_augment, tiny_recipe, data, tmp_path):
    shutil.copytree(tiny_recipe.with_name("encoder"), data / "encoders" / "nobody--fetched")
    options = build_set_options(
        model__encoder="nobody/fetched", training__epochs=1, adapt__subwords=500
    )
    get_skipped_stages(run_augment(*options, teacher=()))
    assert read_model_metadata(tmp_path / "out/teacher/model").settings.encoder == "nobody/fetched"
    moved = data.rename(tmp_path / "moved")
    again = get_skipped_stages(run_augment(*options, "--data", moved, teacher=()))
    assert again >= {"br text to adapt to", "encoder", "model", "br trees"}
    result = run_udgraft("train", "--recipe", tiny_recipe, *options, "--data", moved, "--out", data)
    assert result.exit_code == 0, result.stderr


def test_encoder_outputs_are_cached_only_to_align_translations(run_augment, monkeypatch):
    calls, cache_layer_output = [], Encoder.cache_layer_output
    monkeypatch.setattr(
        Encoder, "cache_layer_output", lambda *a: calls.append(a) or cache_layer_output(*a)
    )
    get_skipped_stages(run_augment("--method=self"))
    get_skipped_stages(run_augment("--set=projection.encoder_aligner=none"))
    assert not calls
    get_skipped_stages(run_augment())
    assert calls


@pytest.mark.parametrize("label", ["tl", "fil", "Filipino", "tl-PH", "tgl_Latn"])
@pytest.mark.parametrize("method", ["self", "graft"])
def test_embedded_test_sentences_reach_no_output(run_augment, tmp_path, label, method):
    data = INPUTS / "safety/leak"
    get_skipped_stages(run_augment("--data", data, "--method", method, langs=label))
    (test_file,) = data.glob("ud/*/*.conllu")
    test_texts = [sentence.get_comment("text").rstrip(".") for sentence in read_conllu(test_file)]
    outputs = [path.read_text("utf-8") for path in (tmp_path / "out").rglob("*.conllu")]
    assert [*read_conllu(tmp_path / "out/tl.conllu")]
    assert not [text for text in test_texts for output in outputs if text in output]


def test_a_teacher_that_trained_on_the_language_is_not_zero_shot(run_augment, data):
    (data / "raw/ga.txt").write_text("".join(f"Tá {n} madra ann.\n" for n in range(9)), "utf-8")
    result = run_augment("--set=data.withhold=['UD_Irish-Sample']", langs="ga")
    assert_input_error(result, "gold trees of 'ga'", "withholds")
    shutil.rmtree(data / "ud/UD_Irish-Sample")
    result = run_augment(langs="ga")
    assert "Irish is few-shot" in result.stderr
    assert "zero-shot" not in result.stderr


def test_a_misspelt_withheld_language_is_rejected(run_augment, tmp_path):
    assert_input_error(run_augment("--set=data.withhold=['Irsh']", teacher=()), "Irsh")
    assert not (tmp_path / "out").exists()


def test_the_run_lock_is_held_from_the_first_stage_to_the_last(run_augment, tmp_path, monkeypatch):
    lock_identities, run_stage = [], StageRunner.run_stage

    def record_lock(runner, planned):
        lock_identities.append((tmp_path / "out/.lock").read_bytes())
        run_stage(runner, planned)

    def run_in_process(rank_count, module, arguments):
        assert run_udgraft(*arguments).exit_code == 0

    monkeypatch.setattr(StageRunner, "run_stage", record_lock)
    monkeypatch.setattr("udgraft.workflows.runner.run_on_ranks", run_in_process)
    get_skipped_stages(run_augment("--student", "--ranks=2"))
    assert len(lock_identities) == 6
    assert len({*lock_identities}) == 1


def test_an_edited_report_is_not_replaced(run_augment, tmp_path):
    get_skipped_stages(run_augment())
    assert run_udgraft("report", tmp_path / "out").exit_code == 0
    (tmp_path / "out/report.html").write_text("My notes")
    assert_input_error(run_augment(), "report.html", "edited")


def test_changed_encoder_files_invalidate_the_teacher(run_augment, tiny_recipe, tmp_path):
    encoder = shutil.copytree(tiny_recipe.with_name("encoder"), tmp_path / "encoder")
    options = build_set_options(model__encoder=encoder, training__epochs=1, augment__method="self")
    get_skipped_stages(run_augment(*options, teacher=()))
    weights = load_file(encoder / "model.safetensors")
    save_file({name: -value for name, value in weights.items()}, encoder / "model.safetensors")
    assert_input_error(run_augment(*options, teacher=()), "teacher", "(encoder)")
    shutil.rmtree(encoder)
    assert "model" in get_skipped_stages(run_augment(*options, teacher=()))


def test_the_stage_key_has_the_version_and_default_settings(run_augment, tmp_path, monkeypatch):
    get_skipped_stages(run_augment())
    all_stages = get_skipped_stages(run_augment())
    with monkeypatch.context() as patch:
        patch.setattr(TreesStage, "version", TreesStage.version + 1)
        assert all_stages - get_skipped_stages(run_augment()) == {"br trees"}
    record = read_json(tmp_path / "out/run.json")
    assert record["stages"]["br EM"]["inputs"]["em"] == Recipe().em.model_dump()


def test_a_dry_run_lists_the_stages_and_writes_nothing(run_augment, tmp_path):
    listing = run_augment("--dry-run", "--student", "--set=adapt.subwords=500", teacher=()).stdout
    kinds = [line.partition("-")[0] for line in listing.splitlines()[1:-4]]
    expected = [
        "alignment",
        "glossing",
        "text",
        "adapt",
        "teacher",
        "parse",
        "em",
        "trees",
        "student",
    ]
    assert kinds == expected
    assert not (tmp_path / "out").exists()
    get_skipped_stages(run_augment())
    assert "0 stages to run" in run_augment("--dry-run").stdout
    assert "1 stage to run" in run_augment("--dry-run", "--sentences=20", "--student").stdout


def test_job_array_elements_give_the_local_result_without_hashing_inputs(
    run_augment, data, tmp_path, monkeypatch
):
    get_skipped_stages(run_augment("--student", teacher=()))
    run = tmp_path / "cluster/chain/synthetic"  # No sibling run has a teacher to reuse.
    options = ["--student", "--job-arrays", "--out", run, "--models", run.parent]
    arrays = run_augment(*options, teacher=()).stdout.splitlines()
    names = [name for line in arrays for name in line.split("|")[2].split()]
    assert_input_error(run_udgraft("stage", run, names[-1]), "which is not done")
    hashed_paths, compute_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib,
        "file_digest",
        lambda f, name: hashed_paths.append(f.name) or compute_digest(f, name),
    )
    for name in names:
        assert run_udgraft("stage", run, name).exit_code == 0
    assert not [path for path in hashed_paths if Path(path).is_relative_to(data)]
    assert f"{len(names)} done" in run_udgraft("status", run).stdout
    assert run_udgraft("report", run).exit_code == 0
    assert (run / "br.conllu").read_bytes() == (tmp_path / "out/br.conllu").read_bytes()
    students = (directory / "student/model" for directory in (run.parent, tmp_path / "out"))
    assert compute_max_weight_difference(*students) == 0
    with (data / "raw/br.txt").open("a") as file:
        file.write("Ul linenn nevez eo hemañ.\n")
    text_stage = next(name for name in names if name.startswith("text"))
    assert_input_error(run_udgraft("stage", run, text_stage), "br.txt", "has changed since")


def test_resubmission_keeps_the_temporary_file_of_a_running_array_element(run_augment, tmp_path):
    run = tmp_path / "out"
    assert run_augment("--job-arrays").exit_code == 0
    temporary_path = run / ".draft-1-br.conllu"
    temporary_path.write_text("unfinished")
    with hold_lease(run / ".claim-br trees", InputError("locked")):
        assert run_augment("--job-arrays").exit_code == 0
        assert_input_error(run_udgraft("report", run), "is not done")
        assert temporary_path.exists()
    (run / "work/br").mkdir(parents=True)
    (run / "work/br/.draft-1-parsed.conllu").write_text("unfinished")
    get_skipped_stages(run_augment())
    assert not [*run.rglob(".draft-*")]


def test_status_and_report_resolve_relative_paths_from_any_directory(
    run_augment, data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = ["--method=self", "--data", data.name]
    get_skipped_stages(run_augment(*options, "--out", "out"))
    monkeypatch.chdir(data)
    assert "2 done" in run_udgraft("status", "../out").stdout
    assert run_udgraft("report", "../out").exit_code == 0
    assert Path.cwd() == data
    monkeypatch.chdir(tmp_path)
    shutil.copytree("out", "copy")
    assert_input_error(run_udgraft("report", "copy"), "was planned as")
    assert len(get_skipped_stages(run_augment(*options, "--out", "copy"))) == 2
    assert "copy/br.conllu" in run_udgraft("report", "copy").stdout


def test_a_shifted_run_gets_no_trees_and_is_in_the_report(run_augment, data, real_data, tmp_path):
    sides = {
        code: (real_data / f"parallel/tatoeba-br-fr.{code}.txt")
        .read_text("utf-8")
        .splitlines()[:600]
        for code in ("br", "fr")
    }
    sides["fr"].append(sides["fr"].pop(300))
    for code, lines in sides.items():
        (data / f"parallel/sample-br-fr.{code}.txt").write_text("\n".join(lines), "utf-8")
    get_skipped_stages(run_augment("--sentences=100"))
    sentence_ids = [s.get_comment("sent_id") for s in read_conllu(tmp_path / "out/br.conllu")]
    assert max(int(sentence_id.rpartition("-")[2]) for sentence_id in sentence_ids) < 330
    match = re.search(r"fr.txt</code>, lines (\d+) to", (tmp_path / "out/report.html").read_text())
    assert abs(int(match[1]) - 301) <= 30
