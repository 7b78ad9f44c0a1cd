"""The model card: a `README.md` with the Hugging Face Hub's metadata."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from udgraft.data.hub import is_hub_name
from udgraft.parser.metadata import ModelMetadata, get_target_languages
from udgraft.treebank.languages import is_iso_code, resolve_language

CARD_FILE = "README.md"
CARD_METRICS = ("UPOS", "UFeats", "Lemmas", "UAS", "LAS")

# The Hub accepts only the identifiers on its own list, and "other".
_HUB_LICENCES = {
    *("apache-2.0", "mit", "gpl-2.0", "gpl-3.0", "lgpl-3.0", "lgpl-lr", "c-uda", "cc0-1.0"),
    *("cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nc-3.0", "cc-by-nc-4.0"),
    *("cc-by-nc-sa-3.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def write_model_card(model_directory: Path, metadata: ModelMetadata) -> None:
    languages = [resolve_language(code) for code in get_target_languages(metadata)]
    encoder = get_public_encoder_name(metadata.settings.encoder)
    title = "A udgraft parser"
    if 0 < len(languages) <= 3:
        title += f" for {', '.join(language.name for language in languages)}"
    origin = "fine-tuned"
    if metadata.distillation:
        checksum = _escape_markdown(metadata.distillation.teacher[:12])
        origin = f"a BiLSTM, distilled from a udgraft parser (checksum {checksum}) fine-tuned"
    header = ModelCardData(
        language=[language.code for language in languages if is_iso_code(language.code)] or None,
        license=_get_hub_licences(metadata),  # type: ignore[arg-type]
        library_name="udgraft",
        pipeline_tag="token-classification",
        base_model=encoder if is_hub_name(encoder) else None,
        tags=["dependency-parsing", "universal-dependencies"],
        model_name=title if metadata.scores else None,
        eval_results=_list_eval_results(metadata) or None,
    )
    paragraphs = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_escape_markdown(title)}",
        f"It annotates text in Universal Dependencies, and is {origin} from "
        f"{_escape_markdown(encoder)}. MODEL is this directory, or its name on the Hub:",
        "```\nudgraft parse MODEL story.txt -o story.conllu\n```",
    ]
    if languages:
        names = ", ".join(f"{language.name} ({language.code})" for language in languages)
        note = " It has only the vocabulary for these." if metadata.exported_languages else ""
        paragraphs += ["## Languages", f"{_escape_markdown(names)}.{note}"]
    paragraphs += ["## Scores", _format_scores(metadata)]
    paragraphs += ["## Training data and licences", _format_sources(metadata)]
    (model_directory / CARD_FILE).write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def get_public_encoder_name(name_or_directory: str) -> str:
    """Return a Hub name unchanged, and only the last component of a local path."""
    return name_or_directory if is_hub_name(name_or_directory) else Path(name_or_directory).name


def _get_hub_licences(metadata: ModelMetadata) -> str | list[str]:
    names = {"-".join(source.licence.lower().split()) for source in metadata.sources}
    identifiers = sorted({name if name in _HUB_LICENCES else "other" for name in names})
    return identifiers[0] if len(identifiers) == 1 else identifiers


def _list_eval_results(metadata: ModelMetadata) -> list[EvalResult]:
    return [
        EvalResult(
            task_type="token-classification",
            task_name="Dependency parsing",
            dataset_type="universal_dependencies",
            dataset_name=name,
            metric_type=metric.lower(),
            metric_name=metric,
            metric_value=round(scores[metric], 2),
        )
        for name, scores in metadata.scores.items()
        for metric in CARD_METRICS
        if metric in scores
    ]


def _format_scores(metadata: ModelMetadata) -> str:
    if not metadata.scores:
        return "No dev or test set was scored, so the accuracy is unknown."
    rows = (
        [name, *(f"{scores[metric]:.1f}" if metric in scores else "" for metric in CARD_METRICS)]
        for name, scores in metadata.scores.items()
    )
    return f"F1 in percent, on gold words.\n\n{_format_table(['Data', *CARD_METRICS], rows, 1)}"


def _format_sources(metadata: ModelMetadata) -> str:
    rows = []
    for source in metadata.sources:
        licence = source.licence
        if source.synthetic_sentences and "model-labelled" not in licence:
            licence += f"; model-labelled: {source.synthetic_sentences:,} of the sentences"
        rows.append([source.name, licence, f"{source.sentences:,}", f"{source.words:,}"])
    return (
        "The licences of these treebanks, and that of the encoder, may limit the model's use. "
        "NC means no commercial use.\n\n"
        + _format_table(["Treebank", "Licence", "Sentences", "Words"], rows, 2)
    )


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_count: int) -> str:
    """Return a Markdown table whose columns after the first `text_count` are right-aligned."""
    alignments = ["---" if index < text_count else "---:" for index in range(len(headings))]
    lines = (map(_escape_markdown, row) for row in (headings, alignments, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
