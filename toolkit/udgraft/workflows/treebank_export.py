"""`udgraft treebank export`: checked and synthetic trees as a directory of a UD release."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import (
    check_output_is_not_input,
    compute_fingerprint,
    path_exists,
    read_text,
    strip_compression_suffix,
    write_text,
)
from udgraft.io.logging import format_count, log_warning, logger
from udgraft.text.filtering import LeakFilter, normalize_for_deduplication
from udgraft.treebank.conllu import format_sentence, parse_sentence
from udgraft.treebank.files import (
    SentenceIdAllocator,
    compute_sentence_id,
    get_comment_key,
    list_distinct_files,
    read_conllu_files,
    write_editable_files,
)
from udgraft.treebank.guidelines import GuidelineChecker, GuidelineWarning
from udgraft.treebank.labels import find_value_problems, parse_features
from udgraft.treebank.languages import UD_FILE_NAME
from udgraft.treebank.release import (
    LICENCE_PLACEHOLDER,
    PLACEHOLDER,
    Release,
    identify_release,
    is_release_file,
)
from udgraft.treebank.review import (
    ReviewStatus,
    create_unmarked_error,
    get_review_status,
    remove_comments,
    remove_review_marks,
)
from udgraft.treebank.sentence import BLANK, Sentence, get_surface_tokens, reconstruct_text
from udgraft.treebank.separation import copy_spacing_from_text
from udgraft.treebank.validation import CommentChecker, GraphChecker, find_line_problems

SPLITS = ("train", "dev", "test")
# The thresholds of UD's release checklist.
MIN_SENTENCES, MIN_WORDS = 20, 100
MIN_TEST_WORDS = 10_000
DEV_FRACTION = 0.1

# Those of udgraft's other commands, and the account, time and status that ArboratorGrew adds.
_PRIVATE_COMMENTS = (
    "sampled_from", "set_aside", "set_aside_from", "morph_of", "user_id", "timestamp", "tags",
)  # fmt: skip
# The directories before a file name with a suffix, which a transcription like /ab/ /cd/ lacks.
_DIRECTORY_PREFIX = re.compile(
    r"(?<=[\s=])(file:/*|[A-Za-z]:|~|\.\.?|\\)?[/\\]([^/\\]{1,255}[/\\]){1,40}"
    r"(?=[^/\\]{1,255}\.\w+([\s,:#]|$))"
)


def export_treebank(
    paths: Sequence[Path],
    directory: Path,
    *,
    language: str | None = None,
    name: str | None = None,
    metadata: Mapping[str, str] = {},
    unmarked: str | None = None,
    include_unchecked: bool = False,
    overwrite: bool = False,
) -> dict[Path, list[Sentence]]:
    """Write the release into `directory`, and return the sentences of each CoNLL-U file.

    `metadata` has values for the README's machine-readable block, by key. `unmarked` is "checked"
    or "unchecked": the status of sentences without marks. Only a release needs none.
    """
    paths = list_distinct_files(paths)
    sentences = [*read_conllu_files(paths)]
    release = identify_release(directory, sentences, language, name, metadata)
    checked, unchecked = _select_versions(sentences, _create_gold_test(paths, unmarked))
    if not (checked or (include_unchecked and unchecked)):
        hint = "correct some trees, or add '# checked = yes' to those that are right"
        raise InputError(f"none of the {len(sentences):,} sentences is checked; {hint}")
    released = {_get_text_key(s): split for s in sentences if (split := _get_file_split(s))}
    splits = _split_sentences([*_prepare_sentences(checked, is_gold=True)], released)
    if include_unchecked:
        splits["train"] += _prepare_sentences(
            _remove_leaks(unchecked, splits["dev"] + splits["test"]), is_gold=False
        )
        log_warning("UD does not release unchecked trees, which --include-unchecked puts in train")
    elif unchecked:
        count = format_count(len(unchecked), "unchecked tree")
        logger.info("Omitted %s; --include-unchecked adds them to train.", count)
    _finalize_splits(splits)
    files = {directory / release.format_file_name(f"ud-{s}"): splits[s] for s in SPLITS}
    files = {path: sentences for path, sentences in files.items() if sentences}
    if not files:
        raise InputError("no sentence passes UD's validation; correct the problems above")
    _write_data_files(directory, files, paths, overwrite)
    _write_documents(directory, release, [s for split in files.values() for s in split])
    return files


def _create_gold_test(paths: Iterable[Path], unmarked: str | None) -> Callable[[Sentence], bool]:
    """Return a predicate that raises `InputError` for a sentence whose status is ambiguous."""
    released_paths = {*filter(is_release_file, paths)}

    def is_gold(sentence: Sentence) -> bool:
        if (status := get_review_status(sentence)) is not ReviewStatus.UNMARKED:
            return status is ReviewStatus.CHECKED
        if unmarked is None and sentence.path not in released_paths:
            hint = "pass `--unmarked checked`, or `--unmarked unchecked` for a parser's output"
            raise create_unmarked_error(sentence, hint)
        return unmarked != "unchecked"

    return is_gold


def _select_versions(
    sentences: Iterable[Sentence], is_gold: Callable[[Sentence], bool]
) -> tuple[list[Sentence], list[Sentence]]:
    """Return the checked and the unchecked sentences, each in its last version.

    Checked sentences of one file are never versions of each other, since a text may repeat one.
    """
    checked: dict[tuple[str, str], list[Sentence]] = {}
    unchecked: dict[str, Sentence] = {}
    gold = []
    for sentence in sentences:
        text = _get_text_key(sentence)
        if not is_gold(sentence):
            unchecked[text] = sentence
            continue
        gold.append(sentence)
        versions = checked.setdefault((sentence.get_comment("sent_id") or "", text), [])
        if versions and versions[0].path != sentence.path:
            if remove_review_marks(versions[0]).rows != remove_review_marks(sentence).rows:
                _warn_about_omission(versions[0].create_error(f"{sentence.path} has another tree"))
            versions.clear()
        versions.append(sentence)
    forms_by_id: dict[str, set[str]] = defaultdict(set)
    for sentence in gold:
        unchecked.pop(_get_text_key(sentence), None)
        forms_by_id[compute_sentence_id(sentence)].update(sentence.forms)

    def is_corrected(sentence: Sentence) -> bool:  # The correction also changed the text.
        gold_forms, forms = forms_by_id[compute_sentence_id(sentence)], {*sentence.forms}
        return 2 * len(gold_forms & forms) >= min(len(gold_forms), len(forms)) > 0

    selected = {id(sentence) for versions in checked.values() for sentence in versions}
    return (
        [sentence for sentence in gold if id(sentence) in selected],
        [sentence for sentence in unchecked.values() if not is_corrected(sentence)],
    )


def _prepare_sentences(sentences: Iterable[Sentence], is_gold: bool) -> Iterator[Sentence]:
    """Yield normalized copies of `sentences`, and omit those that UD's validator would reject.

    Raise `InputError` if a gold sentence is not valid CoNLL-U.
    """
    guideline_checker = GuidelineChecker()
    for original in sentences:
        sentence = _normalize_sentence(original)
        error = next(_find_format_problems(sentence), None)
        if error and is_gold:
            raise error
        if not error:
            problems = guideline_checker.find_problems(sentence)
            error = next((p for p in problems if not isinstance(p, GuidelineWarning)), None)
        if error:
            _warn_about_omission(error)
            continue
        if not is_gold:
            sentence.comments.append(f"# synthetic = {original.get_comment('synthetic') or 'yes'}")
        yield sentence


def _normalize_sentence(original: Sentence) -> Sentence:
    """Return a copy in NFC, without marks and local paths, with a valid `sent_id` and `text`."""
    lines = unicodedata.normalize("NFC", format_sentence(remove_review_marks(original)))
    sentence = parse_sentence(lines.rstrip("\n").split("\n"), original.path, 1)
    text = " ".join((sentence.get_comment("text") or "").split())
    if not copy_spacing_from_text(text, sentence):
        if text:
            error = original.create_error("'# text' differs from the tokens, and is rewritten")
            log_warning(error.cause, error.path, error.line)
        text = reconstruct_text(sentence).strip()
    remove_comments(sentence, ["text", *_PRIVATE_COMMENTS])
    sentence.comments = [
        comment if _has_running_text(comment) else _DIRECTORY_PREFIX.sub("", comment)
        for comment in sentence.comments
    ]
    _set_sentence_id(sentence, re.sub(r"[\s/]+", "_", compute_sentence_id(sentence)), text)
    for word in sentence.words:
        with suppress(ValueError):  # `find_value_problems` reports it with its line.
            word.feats = parse_features([word.feats])
    # The rows keep their line numbers.
    sentence.line = (original.line or 1) + len(original.comments) - len(sentence.comments)
    return sentence


def _has_running_text(comment: str) -> bool:
    return bool(re.search("text|gloss|transl", get_comment_key(comment)))


def _set_sentence_id(sentence: Sentence, sentence_id: str, text: str) -> None:
    """Put `sent_id` and `text` first among the comments, after any `newdoc` and `newpar`."""
    remove_comments(sentence, ["sent_id", "text"])
    sentence.comments[:0] = [f"# sent_id = {sentence_id}", f"# text = {text}"]
    sentence.comments.sort(key=lambda comment: not _is_boundary(comment))


def _is_boundary(comment: str) -> bool:
    return get_comment_key(comment) in ("newdoc", "newpar")


def _find_format_problems(sentence: Sentence) -> Iterator[InputError]:
    yield from GraphChecker().find_problems(sentence)
    yield from CommentChecker().find_problems(sentence)
    for row, line in zip(
        sentence.rows, format_sentence(Sentence(sentence.rows)).split("\n"), strict=False
    ):
        for message in (*find_line_problems(line), *find_value_problems(row)):
            yield sentence.create_error(message, row)


def _split_sentences(
    sentences: list[Sentence], released: Mapping[str, str]
) -> dict[str, list[Sentence]]:
    """Split gold `sentences` as UD recommends, and omit from train the duplicates of the others.

    A sentence keeps its split in an earlier release, which `released` has by `_get_text_key`.
    """
    split_by_id = {
        id(s): split
        for s in sentences
        if (split := _get_file_split(s) or released.get(_get_text_key(s)))
    }
    word_counts = dict.fromkeys([*SPLITS, ""], 0)
    for sentence in sentences:
        word_counts[split_by_id.get(id(sentence), "")] += len(sentence.words)
    total = sum(word_counts.values())
    if sentences and (len(sentences) < MIN_SENTENCES or total < MIN_WORDS):
        message = f"UD requires {MIN_SENTENCES} checked sentences and {MIN_WORDS} words"
        log_warning(f"{message}, and there are {len(sentences)} and {total}")
    for unit in _list_units([s for s in sentences if id(s) not in split_by_id]):
        split = "train"
        if total < 2 * MIN_TEST_WORDS or word_counts["test"] < MIN_TEST_WORDS:
            split = "test"
        elif word_counts["dev"] < DEV_FRACTION * (total - word_counts["test"]):
            split = "dev"
        word_counts[split] += sum(len(sentence.words) for sentence in unit)
        split_by_id |= dict.fromkeys(map(id, unit), split)
    held_out = {_get_text_key(s) for s in sentences if split_by_id[id(s)] != "train"}
    splits: dict[str, list[Sentence]] = {split: [] for split in SPLITS}
    for sentence in sentences:
        if (split := split_by_id[id(sentence)]) == "train" and _get_text_key(sentence) in held_out:
            _warn_about_omission(sentence.create_error("it repeats a dev or test sentence"))
        else:
            splits[split].append(sentence)
    return splits


def _get_file_split(sentence: Sentence) -> str:
    match = UD_FILE_NAME.fullmatch(strip_compression_suffix(sentence.path or Path()))
    return match["split"].lower() if match else ""


def _list_units(sentences: Iterable[Sentence]) -> list[list[Sentence]]:
    """Return the documents, and the other sentences with their duplicates, in hash order.

    A document is cut where it reaches the size of a test set.
    """
    units: dict[str, list[Sentence]] = defaultdict(list)
    key, document_path, remaining_words = "", None, 0
    for sentence in sentences:
        is_in_document = document_path is not None and sentence.path == document_path
        starts_document = "newdoc" in map(get_comment_key, sentence.comments)
        if starts_document or not is_in_document or remaining_words <= 0:
            key, remaining_words = compute_fingerprint(_get_text_key(sentence)), MIN_TEST_WORDS
            document_path = sentence.path if starts_document or is_in_document else None
        units[key].append(sentence)
        remaining_words -= len(sentence.words)
    return [units[key] for key in sorted(units)]


def _remove_leaks(unchecked: Sequence[Sentence], held_out: Sequence[Sentence]) -> list[Sentence]:
    """Return the sentences of `unchecked` that neither overlap nor derive from `held_out` ones."""
    leak_filter, held_out_ids = LeakFilter(held_out), {*map(compute_sentence_id, held_out)}
    remaining = [
        sentence
        for sentence in unchecked
        if sentence.get_comment("morph_of") not in held_out_ids
        and not leak_filter.is_leak(reconstruct_text(sentence))
    ]
    if count := len(unchecked) - len(remaining):
        logger.info("Omitted for overlap with dev or test: %s.", format_count(count, "tree"))
    return remaining


def _finalize_splits(splits: Mapping[str, list[Sentence]]) -> None:
    """Make `sent_id` unique across `splits`, and repair what depends on the adjacent sentences."""
    allocator = SentenceIdAllocator()
    for split in reversed(SPLITS):
        sentences = splits[split]
        is_enhanced = any(word.deps != BLANK for sentence in sentences for word in sentence.words)
        for index, sentence in enumerate(sentences):
            sentence_id = allocator.allocate_id(compute_sentence_id(sentence))
            _set_sentence_id(sentence, sentence_id, sentence.get_comment("text") or "")
            if index and _is_boundary(sentence.comments[0]):
                get_surface_tokens(sentences[index - 1])[-1].set_misc("SpaceAfter", None)
            for word in sentence.words:
                if is_enhanced and word.deps == BLANK:
                    word.deps = f"{word.head}:{word.deprel}"


def _write_data_files(
    directory: Path, files: Mapping[Path, list[Sentence]], inputs: Sequence[Path], overwrite: bool
) -> None:
    """Write `files`, and delete the other splits in `directory`, which may repeat sentences."""
    existing = sorted(directory.glob("[!.]*-ud-*.conllu"))
    obsolete = [path for path in existing if path not in files]
    for path in obsolete:
        check_output_is_not_input(path, inputs)
        if not overwrite:
            raise InputError("is not part of this export; move it, or pass --overwrite", path)
    texts = {path: [*map(format_sentence, sentences)] for path, sentences in files.items()}
    write_editable_files(texts, inputs, overwrite=overwrite)
    for path in obsolete:
        path.unlink()


def _write_documents(directory: Path, release: Release, sentences: Sequence[Sentence]) -> None:
    """Write the README and the licence file, keeping the user's text in both."""
    readme = directory / ("README.txt" if path_exists(directory / "README.txt") else "README.md")
    licence, licence_name = directory / "LICENSE.txt", release.metadata.get("License")
    previous = read_text(readme).replace("\r\n", "\n") if path_exists(readme) else None
    texts = {readme: release.format_readme(previous, sentences)}
    if not path_exists(licence) or read_text(licence) == LICENCE_PLACEHOLDER:
        notice = f"This treebank is licensed under {licence_name}.\n"
        texts[licence] = notice if licence_name else LICENCE_PLACEHOLDER
    for path, text in texts.items():
        with write_text(path) as file:
            file.write(text)
    if names := [path.name for path, text in texts.items() if PLACEHOLDER in text]:
        logger.info("Replace each %s in %s.", PLACEHOLDER, " and ".join(names))
    if directory.resolve().name != release.repository_name:
        logger.info("UD would name this directory %s.", release.repository_name)


def _get_text_key(sentence: Sentence) -> str:
    text = reconstruct_text(sentence)
    return normalize_for_deduplication(text) or text


def _warn_about_omission(error: InputError) -> None:
    log_warning(f"omitted {error.cause}", error.path, error.line)
