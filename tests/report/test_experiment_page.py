import os
import re
import shutil
import subprocess
from dataclasses import replace
from importlib.resources import files
from urllib.parse import unquote

import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import findSystemFonts

from report.simulation import (
    BASELINE,
    BRETON,
    GRAFT,
    NAMES_WITH_MARKUP,
    make_other_test_sets,
    make_test_set,
    simulate_results,
)
from support import make_sentence
from udgraft.experiment.results import (
    StageRecord,
    SubwordCoverage,
    SyntheticTreebank,
    System,
)
from udgraft.report.experiment import sections
from udgraft.report.experiment.output import write_report_files
from udgraft.report.experiment.scores import ScoreIndex
from udgraft.report.experiment.verdicts import build_verdicts
from udgraft.report.plots import use_plot_style, write_pdf
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.languages import resolve_language
from udgraft.treebank.typology import load_typology

SCRIPTS = ["ที่นี่ภาษาไทย", "பழமொழி", "Yorùbá-ọ̀rọ̀"]
NAMES = NAMES_WITH_MARKUP + SCRIPTS
HAS_NOTO = all(name in str(findSystemFonts()) for name in ("NotoSansThai", "NotoSansTamil"))


def write_trees(path, *texts):
    write_conllu(path, (make_sentence(text, range(len(text.split()))) for text in texts))
    return path


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def get_rendered_fonts(page, selector, index):
    session = page.context.new_cdp_session(page)
    root = session.send("DOM.getDocument")["root"]["nodeId"]
    session.send("CSS.enable")
    nodes = session.send("DOM.querySelectorAll", {"nodeId": root, "selector": selector})["nodeIds"]
    fonts = session.send("CSS.getPlatformFontsForNode", {"nodeId": nodes[index]})["fonts"]
    return [font["familyName"] for font in fonts]


@pytest.fixture(scope="module")
def browser():
    if os.environ.get("CI") != "true":
        pytest.importorskip("playwright")
        if not shutil.which("chromium"):
            pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "CI must have chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a report, and assert that no error or request occurs."""
    page, events = browser.new_page(offline=True), []
    for event_type in ("console", "pageerror", "dialog"):
        page.on(event_type, lambda event: events.append(event))
    page.on("request", lambda request: request.is_navigation_request() or events.append(request))

    def open_page(results):
        write_report_files(tmp_path / "report", results)
        page.goto((tmp_path / "report" / "report.html").as_uri())
        page.evaluate(
            "document.querySelectorAll('details').forEach(element => element.open = true)"
        )
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_page
    page.close()
    assert not events


def test_large_report_fits_viewport_and_links_all_files(open_report, tmp_path):
    gains = {BASELINE: 0} | {System("graft", "graft", 100 * step): step for step in range(1, 20)}
    page = open_report(
        simulate_results(gains, [BRETON, *make_other_test_sets(249)], sentence_count=10)
    )
    assert page.locator("#table-other-las tbody tr").count() == 249
    assert page.locator("#table-other-las thead th").count() == 1 + 20
    links = page.eval_on_selector_all(
        "a", "all => all.map(element => element.getAttribute('href'))"
    )
    file_names = read_files(tmp_path / "report").keys() - {"report.html"}
    assert {unquote(link) for link in links if link[0] != "#"} == file_names
    assert all(page.locator(link).count() == 1 for link in links if link[0] == "#")


def test_names_and_forms_are_escaped(open_report, tmp_path):
    trees = write_trees(tmp_path / "trees.conllu", " ".join(NAMES))
    test_set = make_test_set("../<script>$x$", "th", "Few", gold=trees, fold_sizes=(5, 5))
    gains = {BASELINE: 0} | {System(name): 20 for name in NAMES}
    results = simulate_results(gains, [test_set], input="text")
    for run in results.runs:
        run.parses[test_set.name] = [trees]
    results = replace(
        results,
        is_on_sample=True,
        synthetic=[SyntheticTreebank("th", NAMES[0], 1, trees)],
        coverage=SubwordCoverage(NAMES, [[0.5] * len(NAMES)] * len(NAMES)),
    )
    page = open_report(results)
    assert page.inner_text("body").startswith("These figures mean nothing")
    assert page.locator("script").count() == 0
    selectors = ["#table-las th", ".tree .form"]
    selectors += [f"[aria-label*='{label}'] text" for label in ("Test curves", "folds", "coverage")]
    for selector in selectors:
        assert set(NAMES) <= set(page.locator(selector).all_text_contents()), selector
    fonts = "all => [...new Set(all.map(element => getComputedStyle(element).fontFamily))]"
    assert len(page.eval_on_selector_all("body, svg text", fonts)) == 1
    assert "figures/folds-script-x.pdf" in read_files(tmp_path / "report")
    if HAS_NOTO:
        for name, script in zip(SCRIPTS, ("Thai", "Tamil"), strict=False):
            (font,) = get_rendered_fonts(page, ".tree .form", NAMES.index(name))
            assert script in font


def test_equal_results_give_identical_files_except_provenance(tmp_path):
    results = simulate_results({BASELINE: 0, GRAFT: 5})
    write_report_files(tmp_path / "a", results)
    write_report_files(tmp_path / "b", replace(results, stages=[StageRecord("teacher", 7, 16)]))
    first, second = read_files(tmp_path / "a"), read_files(tmp_path / "b")
    assert {name for name in first if first[name] != second[name]} == {
        "report.html", "tables/provenance-stages.csv", "tables/provenance-stages.tex",
    }  # fmt: skip


def test_empty_sections_are_omitted(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "has_uriel", lambda: False)
    write_report_files(
        tmp_path,
        replace(simulate_results(test_sets=[]), languages={resolve_language("kw"): "zero-shot"}),
    )
    html = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall('<h2 id="(.*?)"', html) == ["typology", "setup", "provenance"]
    assert "No test set" in html
    assert "pip install" in html


def test_sample_trees_skip_sentences_with_different_boundaries(tmp_path):
    gold = write_trees(tmp_path / "gold.conllu", "a b c d e f", "g h", "i j k l m n", "o p")
    folds = [
        write_trees(tmp_path / "1.conllu", "a b c d e f g h"),
        write_trees(tmp_path / "2.conllu", "ij k l m n", "o p"),
    ]
    results = simulate_results({BASELINE: 0, GRAFT: 9}, [replace(BRETON, gold=gold)])
    results.runs[0].parses[BRETON.name] = [gold]
    results.runs[1].parses[BRETON.name] = folds
    scores = ScoreIndex(results)
    (breton,) = sections.select_samples(scores, build_verdicts(scores))
    first_forms = [
        (parsed.gold.forms[0], parsed.parses["graft"].forms[0]) for parsed in breton.parsed
    ]
    assert first_forms == [("i", "ij"), ("o", "o")]


def test_pdf_embeds_fallback_fonts_for_non_latin_scripts(tmp_path):
    if not (HAS_NOTO and shutil.which("pdffonts")):
        pytest.skip("needs Noto's fonts and pdffonts")
    with use_plot_style():
        figure = Figure()
        figure.add_subplot().set_xticks(range(len(SCRIPTS)), SCRIPTS)
        write_pdf(tmp_path / "plot.pdf", figure)
    fonts = subprocess.check_output(["pdffonts", tmp_path / "plot.pdf"], text=True)
    assert "Thai" in fonts
    assert "Tamil" in fonts
    assert "Grantha" not in fonts
    assert "LastResort" not in fonts


def test_uriel_finds_nearest_languages_without_writing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    installed = set(files("urielplus").rglob("*.npz"))
    sources = list(map(resolve_language, ["cy", "fr", "id", "te", "tr", "ar", "unlisted"]))
    expected = {"br": "cy", "tl": "id", "ta": "te", "kk": "tr", "mt": "ar"}
    typology = load_typology([*map(resolve_language, expected), *sources])
    assert {
        code: typology.find_nearest_languages(resolve_language(code), sources)[0].code
        for code in expected
    } == expected
    assert sources[-1] not in typology.languages
    assert set(files("urielplus").rglob("*.npz")) == installed
    assert not list(tmp_path.iterdir())
