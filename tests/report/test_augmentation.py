import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import INPUTS
from udgraft.augment.assessment import Assessment
from udgraft.parser.metadata import ModelMetadata, TrainingSource
from udgraft.report.augmentation import write_augmentation_page
from udgraft.report.verdict import build_verdict
from udgraft.runs.recipe import ModelSettings, Recipe
from udgraft.treebank.languages import resolve_language
from udgraft.workflows.augment import LanguageResult

PLAN = SimpleNamespace(recipe=Recipe(), is_on_sample=False, data_directory=Path("my data"))
ALIGNMENT_COUNTS = {
    "lines": 3000,
    "dropped": {"are in a shifted run": 1500},
    "shifted_runs": [{"file": "<a>.fr.txt", "first_line": 1501, "last_line": 3000}],
    "languages": ["fr"],
    "to_grow": 1,
}


def build_result(confidence=0.9, words=200_000, **changes):
    source = TrainingSource(name="Welsh-CCG", licence="", sentences=1, words=words, language="cy")
    result = LanguageResult(
        language=resolve_language("br"),
        resource_level="zero-shot",
        text_counts={"lines": 9, "dropped": {"are too short": 2}},
        alignment_counts=ALIGNMENT_COUNTS,
        em_history=[],
        treebank=INPUTS / "multiword_tokens.conllu",
        tree_count=1000,
        teacher=ModelMetadata(settings=ModelSettings(), sources=[source], labels={}),
        neighbours=[resolve_language("cy")],
        assessment=Assessment(
            encoder="org/<tiny>",
            subwords_per_word=2,
            confidence=confidence,
            lexicon_confidence=confidence,
            lexicon_word_count=0,
        ),
    )
    return result._replace(**changes)


def test_page_has_verdict_counts_that_add_up_and_diagnostics_last(tmp_path):
    table, *lines = write_augmentation_page(tmp_path / "report.html", [build_result()], PLAN)
    assert [cell.text for cell in table.rows[0].cells[:4]] == ["Breton", "3", "1", "18"]
    assert "  Evidence: 1,500 sentences with translations into French." in lines
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;tiny&gt;, reads Breton well" in html
    assert "<code>&lt;a&gt;.fr.txt</code>, lines 1501 to 3000" in html
    assert html.index("Most similar: Welsh") < html.index("Sample trees") < html.index("subwords")
    counts = [
        [int(number.replace(",", "")) for number in re.findall(r'"number">([\d,]+)<', section)]
        for section in re.findall(r'<table class="sum">(.*?)</table>', html, re.DOTALL)
    ]
    assert counts == [[2, 5, 2, 9], [1, 1499, 1500, 3000]]


@pytest.mark.parametrize(
    ("result", "grade", "advice", "command"),
    [
        (build_result(), "good", "Correct", "refine"),
        (build_result(0.2), "poor", "Correct", "refine"),
        (build_result(0.2, alignment_counts=None), "poor", "Add translated", "import"),
        (build_result(tree_count=30), "good", "Add more text", "import"),
        (build_result(words=2000), "unknown", "Correct", "refine"),
        (build_result(assessment=None), "unknown", "Correct", "refine"),
    ],
)
def test_verdict_names_one_next_step(result, grade, advice, command):
    verdict = build_verdict(result, PLAN)
    assert verdict.grade == grade
    assert verdict.next_step.advice.startswith(advice)
    arguments = shlex.split(verdict.next_step.command)
    assert arguments[1] == command
    assert ("my data" in arguments) == (command == "import")


def test_estimate_rises_with_confidence_and_stays_in_range():
    estimates = [build_result(step / 20).assessment.estimate_las() for step in range(21)]
    assert estimates == sorted(estimates)
    assert all(0 <= low <= value <= high <= 100 for value, low, high in estimates)


def test_verdict_names_a_word_list_and_does_not_ask_for_one():
    assessment = build_result(0.2).assessment.model_copy(update={"lexicon_word_count": 900})
    verdict = build_verdict(build_result(alignment_counts=None, assessment=assessment), PLAN)
    assert "Evidence: a word list, but no translated sentences." in verdict.evidence
    assert verdict.next_step.advice == "Add translated sentences, and run augment again."
