import re
import shutil
import unicodedata

import pytest

from support import INPUTS, assert_input_error, assert_valid_ud, run_udgraft
from udgraft.data.directory import SAMPLE_DATA
from udgraft.treebank.conllu import read_conllu, write_conllu

YORUBA, ENGLISH = (SAMPLE_DATA / f"parallel/sample-yo-en.{code}.txt" for code in ("yo", "en"))
PARSED = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
SAFETY_INPUTS = INPUTS / "safety"
WITH_BLANKS = [INPUTS / f"parallel_blank_line.{side}.txt" for side in ("src", "tgt")]


@pytest.fixture
def run_project(tiny_model, tmp_path):
    def run_command(*arguments, model=("--model", tiny_model, "--precision=fp32")):
        result = run_udgraft("project", "trees", *arguments, *model, "-o", tmp_path / "out.conllu")
        if result.exit_code == 0:
            result.trees = [*read_conllu(tmp_path / "out.conllu")]
        return result

    return run_command


def get_column(trees, name):
    return [getattr(word, name) for tree in trees for word in tree.words]


@pytest.fixture
def identity_links(tmp_path):
    """Return a Pharaoh file that aligns each word of `PARSED` to itself."""
    lines = (" ".join(f"{i}-{i}" for i in range(len(s.words))) for s in read_conllu(PARSED))
    (tmp_path / "same.links").write_text("\n".join(lines))
    return tmp_path / "same.links"


@pytest.mark.parametrize("method", ["graft", "copy", "vote"])
def test_each_method_writes_valid_marked_trees(run_project, tmp_path, method):
    sources = [ENGLISH] if method == "copy" else [ENGLISH, ENGLISH]
    result = run_project(YORUBA, *sources, "--method", method, "--html", tmp_path / "page.html")
    assert_valid_ud(tmp_path / "out.conllu")
    assert [tree.get_comment("synthetic") for tree in result.trees] == [method] * 30
    words = [word for tree in result.trees for word in tree.words]
    confidences = [float(word.get_misc("Confidence")) for word in words]
    doubtful = [c for w, c in zip(words, confidences, strict=True) if w.get_misc("Doubtful")]
    assert len(doubtful) <= len(words) / 4
    assert all(confidence < 0.5 for confidence in doubtful)
    assert f"About {len(words) - sum(confidences):.0f} words" in result.stderr
    assert (tmp_path / "page.html").read_text("utf-8").count("<svg") == 30 * len(sources)


def test_unaligned_words_keep_the_teacher_prediction(run_project, tiny_model, tmp_path):
    (tmp_path / "none.links").write_text("\n" * 30)
    trees = run_project(YORUBA, ENGLISH, "--links", tmp_path / "none.links").trees
    run_udgraft("parse", tiny_model, YORUBA, "--precision=fp32", "-o", tmp_path / "teacher.conllu")
    for name in ("head", "deprel", "upos", "feats"):
        assert get_column(trees, name) == get_column(read_conllu(tmp_path / "teacher.conllu"), name)


def test_high_alignment_scores_override_the_teacher(run_project, identity_links):
    trees, gold = (
        run_project(PARSED, PARSED, "--links", identity_links).trees,
        [*read_conllu(PARSED)],
    )
    for name in ("head", "upos"):
        matches = [
            a == b for a, b in zip(get_column(trees, name), get_column(gold, name), strict=True)
        ]
        assert sum(matches) > 0.9 * len(matches)


@pytest.mark.parametrize("method", ["graft", "copy", "vote"])
def test_existing_target_annotation_is_ignored(run_project, tmp_path, method):
    unannotated = [*read_conllu(PARSED)]
    for word in (word for sentence in unannotated for word in sentence.words):
        word.lemma = word.upos = word.feats = word.deprel = "_"
        word.head = None
    write_conllu(tmp_path / "unannotated.conllu", unannotated)
    sources = [*read_conllu(PARSED)]
    for sentence in sources:  # Reversed spelling, so that the two sides are not identical.
        sentence.comments = []
        for row in sentence.rows:
            row.form = row.form[::-1] + "x"
    write_conllu(tmp_path / "source.conllu", sources)
    options = [tmp_path / "source.conllu", "--method", method, "--aligner=hmm"]
    assert (
        run_project(PARSED, *options).trees
        == run_project(tmp_path / "unannotated.conllu", *options).trees
    )


def test_best_option_selects_by_coverage_and_preserves_order(run_project, identity_links):
    lines = identity_links.read_text().splitlines()
    identity_links.write_text("\n".join(x if i % 2 else "0-0" for i, x in enumerate(lines)))
    trees = run_project(PARSED, PARSED, "--links", identity_links, "--best=9", model=()).trees
    names = [sentence.get_comment("sent_id") for sentence in read_conllu(PARSED)]
    indices = [names.index(tree.get_comment("sent_id")) for tree in trees]
    assert indices == sorted(indices)
    assert [position % 2 for position in indices] == [1] * 9


def test_separately_parsed_sides_remain_aligned(run_project, tiny_model, tmp_path):
    parsed = [tmp_path / f"{name}.conllu" for name in ("source", "target")]
    for text, output in zip(WITH_BLANKS, parsed, strict=True):
        run_udgraft("parse", tiny_model, text, "-o", output)
    for target in (parsed[1], WITH_BLANKS[1]):
        trees = run_project(target, parsed[0], "--format=tokens").trees
        assert [tree.get_comment("sent_id") for tree in trees] == ["1", "4"]


def test_bare_carriage_return_is_rejected(run_project, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo\rhalves\nthree\n")
    assert_input_error(run_project(*[tmp_path / "a.txt"] * 2), "a.txt, line 2", "carriage return")


def test_enhanced_annotation_is_removed(run_project):
    trees = run_project(*[INPUTS / "empty_nodes.conllu"] * 2).trees
    assert {(row.is_word, row.xpos, row.deps) for t in trees for row in t.rows} == {
        (True, "_", "_")
    }


def test_pair_with_a_blank_side_is_skipped(run_project):
    result = run_project(*WITH_BLANKS[::-1])
    assert [tree.get_comment("sent_id") for tree in result.trees] == ["1", "4"]
    assert "blank side: 2 (line 2, 3)" in result.stderr
    lines = run_udgraft("project", "align", *WITH_BLANKS, "--aligner=hmm").stdout.splitlines()
    assert [*map(bool, lines)] == [True, False, False, True]


def test_bom_crlf_and_nfd_input_gives_equal_trees(run_project, tmp_path):
    text = unicodedata.normalize("NFD", YORUBA.read_text("utf-8")) + "\n\n"
    (tmp_path / "yo.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert run_project(tmp_path / "yo.txt", ENGLISH).trees == run_project(YORUBA, ENGLISH).trees


def test_invalid_input_is_rejected_with_its_location(run_project, tmp_path):
    assert_input_error(run_project(YORUBA, WITH_BLANKS[0]), "yo.txt: has 30", "src.txt has 4")
    assert_input_error(run_project(YORUBA, ENGLISH, model=()), "en.txt", "has no trees")
    assert_input_error(run_project(*[INPUTS / "several_roots.conllu"] * 2), "several roots")
    links = tmp_path / "bad.links"
    for text, message in (
        ("0-0\n" * 29, "has 29 lines, but the text has 30"),
        ("0-0\n99-0\n" * 15, "line 2: link 99-0 is out of range"),
        ("0-0 x\n" * 30, "line 1: 'x' is not a link"),
    ):
        links.write_text(text)
        assert_input_error(run_project(YORUBA, ENGLISH, "--links", links), message)
    assert not (tmp_path / "out.conllu").exists()
    assert_input_error(
        run_project(YORUBA, ENGLISH, "--links", links, "--html", links), "also an input"
    )


def test_html_page_escapes_word_forms(run_project, tmp_path):
    (tmp_path / "a.txt").write_text("<script>alert(1)</script> <b>x</b>")
    files = [tmp_path / "a.txt"] * 3
    run_project(*files, "--format=tokens", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<b>" not in page


def test_trailing_blank_line_does_not_hide_a_missing_line():
    files = [SAFETY_INPUTS / f"a.{code}.txt" for code in ("en", "tl")]
    result = run_udgraft("project", "align", *files, "--aligner=hmm")
    assert_input_error(result, "a.tl.txt: has 4", "a.en.txt has 3")


def test_identical_pairs_get_no_links_and_no_trees(run_project, tmp_path):
    lines = ENGLISH.read_text("utf-8").splitlines()
    lines[4] = YORUBA.read_text("utf-8").splitlines()[4].upper()
    source = tmp_path / "en.txt"
    source.write_text("\n".join(lines), "utf-8")
    result = run_udgraft("project", "align", source, YORUBA, "--aligner=hmm")
    assert [*map(bool, result.stdout.splitlines())] == [index != 4 for index in range(30)]
    assert re.search(r"en.txt, line 5: skipped 1 pair .* identical", result.stderr)
    assert "5" not in [tree.get_comment("sent_id") for tree in run_project(YORUBA, source).trees]
    assert len(run_project(YORUBA, source, ENGLISH).trees) == 30
    assert_input_error(run_project(YORUBA, shutil.copy(YORUBA, source)), "no usable", "identical")


def test_swapped_files_in_a_data_directory_are_rejected(run_project, tmp_path):
    data_directory = shutil.copytree(SAMPLE_DATA, tmp_path / "data")
    target = shutil.copy(ENGLISH, data_directory / "parallel/swapped.yo.txt")
    assert_input_error(run_project(target, YORUBA), "no usable", "wrong language")


def test_sud_relations_are_projected_whole(run_project):
    files = [SAFETY_INPUTS / f"sud_relations.{suffix}" for suffix in ("pcm.txt", "conllu", "links")]
    arguments = [*files[:2], "--links", files[2]]
    for method in ("vote", "copy"):
        trees = run_project(*arguments, "--method", method, model=()).trees
        assert get_column(trees, "deprel") == ["det", "subj", "root", "comp:aux", "comp:obj"]
    assert_input_error(run_project(*arguments), "comp:aux, comp:obj, subj", "--method vote")


@pytest.mark.parametrize(
    "arguments",
    [
        ("align", ENGLISH, YORUBA, "--aligner=hmm", "-o"),
        ("trees", PARSED, PARSED, "--aligner=hmm", "-o"),
        ("trees", PARSED, PARSED, "--aligner=hmm", "--html"),
    ],
)
def test_modified_output_requires_overwrite(arguments, tmp_path):
    output = tmp_path / "output"
    command = ["project", *arguments, output]
    assert [run_udgraft(*command).exit_code for _ in range(2)] == [0, 0]
    output.write_text("corrected")
    assert_input_error(run_udgraft(*command), "--overwrite")
    assert output.read_text() == "corrected"
    assert run_udgraft(*command, "--overwrite").exit_code == 0
