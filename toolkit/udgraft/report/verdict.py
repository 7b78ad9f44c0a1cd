"""The verdict on one language of an `augment` run, in sentences that a linguist can act on."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from udgraft.augment.assessment import Assessment
from udgraft.parser.metadata import get_trained_languages
from udgraft.treebank.languages import resolve_language
from udgraft.workflows.augment import AugmentationPlan, LanguageResult
from udgraft.workflows.refinement_state import RefinementState

# The lowest estimated LAS of each grade, and what its trees are good for.
GRADES = (
    (65, "good", "Correcting these trees should be much quicker than annotating."),
    (45, "fair", "These trees are a first draft: correct them before you rely on them."),
    (0, "poor", "Most words are wrong: draw no conclusions from these trees."),
)
# With fewer parallel sentences, most words of a language have no translation embedding.
MIN_PARALLEL_SENTENCES = 1000
MIN_TREES = 200
# A teacher with less training data overfits, so its confidence is far above its LAS.
MIN_TEACHER_WORDS = 100_000


class NextStep(NamedTuple):
    advice: str
    command: str


class Verdict(NamedTuple):
    estimate: str
    grade: str
    quality: str
    evidence: list[str]
    next_step: NextStep


def build_verdict(result: LanguageResult, plan: AugmentationPlan) -> Verdict:
    evidence, next_step = [*_describe_evidence(result)], _select_next_step(result, plan)
    if not result.assessment:
        quality = "These trees are from an earlier version of udgraft, which made no estimate."
        return Verdict("", "unknown", quality, evidence, next_step)
    if (word_count := sum(source.words for source in result.teacher.sources)) < MIN_TEACHER_WORDS:
        quality = f"A teacher that trained on only {word_count:,} words gives no reliable estimate."
        return Verdict("", "unknown", f"{quality} Expect many errors.", evidence, next_step)
    value, low, high = result.assessment.estimate_las()
    grade, use = next((grade, use) for bound, grade, use in GRADES if value >= bound)
    quality = f"About {value} of every 100 words get the right head and relation (LAS). {use}"
    if plan.recipe.augment.method == "unsup":  # It discards the teacher's scores.
        grade, quality = "unknown", "The method unsup gives trees far worse than the estimate."
    evidence.insert(0, _describe_encoder(result.language.name, result.assessment))
    return Verdict(f"{value} ({low} to {high})", grade, quality, evidence, next_step)


def _describe_encoder(language_name: str, assessment: Assessment) -> str:
    phrase = {
        "well": f"reads {language_name} well",
        "partly": f"reads {language_name} only partly",
        "hardly": f"can hardly read {language_name}",
    }[assessment.coverage]
    text = f"The pretrained encoder, {Path(assessment.encoder).name}, {phrase}."
    if word_count := assessment.lexicon_word_count:
        return f"{text} It reads {word_count:,} words through their translations instead."
    return text


def _describe_evidence(result: LanguageResult) -> Iterator[str]:
    text = f"Sources: treebanks of {len(get_trained_languages(result.teacher))} languages"
    names = ", ".join(language.name for language in result.neighbours)
    yield f"{text}. Most similar: {names}." if names else f"{text}."
    if result.parallel_count and result.alignment_counts:
        names = ", ".join(resolve_language(c).name for c in result.alignment_counts["languages"])
        yield f"Evidence: {result.parallel_count:,} sentences with translations into {names}."
    elif _has_lexicon(result):
        yield "Evidence: a word list, but no translated sentences."
    else:
        yield "Evidence: no translated sentences."


def _has_lexicon(result: LanguageResult) -> bool:
    return bool(result.assessment and result.assessment.lexicon_word_count)


def _select_next_step(result: LanguageResult, plan: AugmentationPlan) -> NextStep:
    """Return the step with the largest expected gain for the user's effort."""
    code = result.language.code
    if plan.is_on_sample:
        return NextStep(
            "Download real treebanks and text.", _format_command("fetch", "--langs", code)
        )
    import_command = _format_command(
        "import", "FILE", "--lang", code, "--data", plan.data_directory
    )
    is_unreadable = result.assessment and result.assessment.coverage == "hardly"
    if is_unreadable and result.parallel_count < MIN_PARALLEL_SENTENCES:
        has_word_list = _has_lexicon(result) and not result.parallel_count
        items = "translated sentences" + ("" if has_word_list else " or a word list")
        return NextStep(f"Add {items}, and run augment again.", import_command)
    if result.tree_count < min(MIN_TREES, plan.recipe.augment.sentences):
        return NextStep("Add more text, and run augment again.", import_command)
    run_directory = result.treebank.parent
    batch = RefinementState(run_directory, result.language).get_batch_path(0)
    command = _format_command("refine", run_directory, batch, "--checked", "all")
    return NextStep("Correct the trees in this command's file, then run it.", command)


def _format_command(*arguments: str | Path) -> str:
    return shlex.join(["udgraft", *map(str, arguments)])
