"""Validation of corrected sentences, recovery of what an editor dropped, and their accumulation."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint
from udgraft.io.logging import format_line_numbers, log_warning
from udgraft.treebank.annotation import CONFIDENCE
from udgraft.treebank.conllu import format_sentence
from udgraft.treebank.files import (
    SentenceIdAllocator,
    compute_sentence_id,
    format_origin,
    get_comment_key,
)
from udgraft.treebank.guidelines import GuidelineChecker
from udgraft.treebank.labels import find_value_problems, validate_labels
from udgraft.treebank.review import (
    CHECKED_COMMENT,
    CHECKSUM_COMMENT,
    ReviewStatus,
    add_checksum,
    compute_checksums,
    create_unmarked_error,
    get_review_status,
    is_checked,
    mark_checked,
    read_verdict,
    remove_comments,
    remove_review_marks,
)
from udgraft.treebank.sampling import get_unspaced_text
from udgraft.treebank.sentence import (
    BLANK,
    ROOT_RELATION,
    Sentence,
    get_surface_tokens,
    reconstruct_text,
    strip_subtype,
)
from udgraft.treebank.separation import copy_spacing_from_text, normalize_sentence
from udgraft.treebank.structure import validate_tree

MAX_WARNINGS = 20
# Two texts with one sent_id are versions of a sentence if this fraction of them matches.
MIN_TEXT_OVERLAP = 0.8
MAX_COMPARED_CHARACTERS = 300

_REQUIRED_COMMENTS = ("sent_id", "text")
_CHECK_HINT = "; `udgraft treebank check` lists all problems"


def extract_corrections(
    sentences: Iterable[Sentence],
    originals: Mapping[str, Sentence],
    generated: Container[str],
    checked_lines: Container[int | None] | None = None,
    custom_labels: Collection[str] = (),
) -> list[Sentence]:
    """Return the checked and the edited `sentences` of one file, or raise `InputError`.

    `originals` has the known sentences by `sent_id`, and `generated` the checksums of all generated
    trees. A sentence that starts at one of `checked_lines` is checked, unless a comment denies
    it. If they are None, a sentence without marks may be a parser's output, which is an error.
    """
    corrections, checked = [], []
    for submitted in map(normalize_sentence, sentences):
        for word in submitted.words:
            word.feats = "|".join(sorted(word.feats.split("|"), key=str.lower))
        sentence = submitted.copy()
        original = originals.get(sentence.get_comment("sent_id") or "")
        if original and SentenceIndex([original]).find_sentence(sentence) is None:
            original = None
        if original:
            _restore_dropped_fields(sentence, original)
        status = get_review_status(sentence, generated)
        if status is ReviewStatus.UNMARKED and original:
            status = _infer_status(sentence, original)
        if status is ReviewStatus.UNMARKED and checked_lines is None:
            hint = "pass `--checked all`, or `--checked N` if only the first N sentences are"
            raise create_unmarked_error(submitted, hint)
        is_declared = sentence.line in (checked_lines or ()) and read_verdict(sentence) is not False
        if status is ReviewStatus.CHECKED or is_declared:
            checked.append(submitted)  # Its comments still give the right line numbers.
            corrections.append(mark_checked(_complete_comments(sentence)))
        elif status is ReviewStatus.EDITED:
            if not sentence.is_synthetic:
                sentence.comments.append("# synthetic = edited")
            corrections.append(add_checksum(_complete_comments(sentence)))
    _validate_sentences(checked, custom_labels)
    return corrections


def merge_corrections(
    stored: Sequence[Sentence], submitted: Iterable[Sentence], repeated: Container[int] = ()
) -> list[Sentence]:
    """Return `stored` with each of `submitted` appended, or in place of its earlier version.

    Those at the `repeated` indices were submitted before, and so replace nothing.
    """
    merged, updated_indices = list[Sentence](), set[int]()
    sentence_index, allocator = SentenceIndex(), SentenceIdAllocator()

    def append_sentence(sentence: Sentence) -> None:
        sentence_index.add_sentence(sentence)
        sentence_id = allocator.allocate_valid_id(compute_sentence_id(sentence))
        merged.append(_set_comment(sentence, "sent_id", sentence_id))

    for sentence in stored:
        append_sentence(sentence)
    for position, sentence in sorted(enumerate(submitted), key=lambda x: not is_checked(x[1])):
        index = sentence_index.find_sentence(sentence, excluded=updated_indices)
        if index is None:
            updated_indices.add(len(merged))
            append_sentence(sentence)
        elif position in repeated:
            continue
        elif index in updated_indices:
            _check_versions_agree(merged[index], sentence)
        elif replacement := _select_replacement(merged[index], sentence):
            merged[index] = _set_comment(replacement, "sent_id", compute_sentence_id(merged[index]))
            updated_indices.add(index)
    return merged


class SentenceIndex:
    """Finds another version of a sentence: by `sent_id` and a similar text, or by the same text."""

    def __init__(self, sentences: Iterable[Sentence] = ()):
        self._texts: list[str] = []
        self._index_by_id: dict[str, int] = {}
        self._index_by_text: dict[str, int] = {}
        for sentence in sentences:
            self.add_sentence(sentence)

    def add_sentence(self, sentence: Sentence) -> None:
        text, index = get_unspaced_text(sentence), len(self._texts)
        self._texts.append(text)
        self._index_by_id.setdefault(compute_sentence_id(sentence), index)
        self._index_by_text.setdefault(text, index)

    def find_sentence(self, sentence: Sentence, excluded: Container[int] = ()) -> int | None:
        """Return the index of its version, or None. Those in `excluded` match only by ID."""
        text = get_unspaced_text(sentence)
        index = self._index_by_id.get(compute_sentence_id(sentence))
        if index is not None and _are_texts_similar(self._texts[index], text):
            return index
        index = self._index_by_text.get(text)
        return None if index is None or index in excluded else index

    def find_parts(self, sentence: Sentence) -> list[int]:
        """Return the index of its version, and those of the sentences that were joined to it."""
        index, text = self.find_sentence(sentence), get_unspaced_text(sentence)
        if index is None:
            return []
        before, version, after = text.partition(self._texts[index])
        others = enumerate(self._texts if version and (before or after) else ())
        return [index, *(i for i, other in others if other in before or other in after)]


def compute_version_key(sentence: Sentence) -> str:
    return compute_fingerprint(format_sentence(sentence))[:16]


def match_words(first: Sentence, second: Sentence) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of the words that two tokenizations of a sentence share."""
    matcher = SequenceMatcher(None, first.forms, second.forms, autojunk=False)
    for start, other_start, size in matcher.get_matching_blocks():
        yield from ((start + offset, other_start + offset) for offset in range(size))


def copy_misc(source: Sentence, target: Sentence) -> None:
    """Add the MISC entries of `source`, except for spacing, to the same words of `target`."""
    source_words, target_words = source.words, target.words
    for source_index, target_index in match_words(source, target):
        word, entries = target_words[target_index], source_words[source_index].misc.split("|")
        entries = [*word.misc.split("|"), *(e for e in entries if not e.startswith("Space"))]
        word.misc = "|".join(entry for entry in entries if entry != BLANK) or BLANK


def _infer_status(sentence: Sentence, original: Sentence) -> ReviewStatus:
    """Return the status of `sentence`, which has lost its marks, from its stored `original`."""
    checksums, expected = compute_checksums(sentence), compute_checksums(original)
    if original.is_synthetic:
        return ReviewStatus.EDITED if checksums.arcs == expected.arcs else ReviewStatus.CHECKED
    return ReviewStatus.CHECKED if checksums == expected else ReviewStatus.UNMARKED


def _restore_dropped_fields(sentence: Sentence, original: Sentence) -> None:
    """Copy from `original` what INCEpTION does not export: most comments, MISC, some spacing."""
    if sentence.words[0].get_misc(CONFIDENCE) and original.is_synthetic:
        if not any(version.get_comment(CHECKSUM_COMMENT) for version in (sentence, original)):
            sentence.comments.append(add_checksum(original.copy()).comments[-1])  # An older run.
        return
    has_comments = any(get_comment_key(c) not in _REQUIRED_COMMENTS for c in sentence.comments)
    has_misc = any(row.misc not in (BLANK, "SpaceAfter=No") for row in sentence.rows)
    if has_comments or has_misc:
        return
    original = remove_review_marks(original)
    copy_misc(original, sentence)
    if copy_spacing_from_text(original.get_comment("text") or "", sentence):
        remove_comments(sentence, ["text"])
    present = {*map(get_comment_key, sentence.comments)}
    sentence.comments += [c for c in original.comments if get_comment_key(c) not in present]


def _complete_comments(sentence: Sentence) -> Sentence:
    """Return `sentence` with a `sent_id`, and with a `text` that agrees with its tokens."""
    text, token_ids = sentence.get_comment("text"), {t.id for t in get_surface_tokens(sentence)}
    for row in sentence.rows:
        if row.id not in token_ids:
            row.set_misc("SpaceAfter", None)
    if not (text and copy_spacing_from_text(text, sentence)):
        if text:
            error = sentence.create_error("`# text` differs from the FORMs, and is rewritten")
            log_warning(error.cause, error.path, error.line)
        sentence = _set_comment(sentence, "text", reconstruct_text(sentence).strip())
    return _set_comment(sentence, "sent_id", compute_sentence_id(sentence))


def _set_comment(sentence: Sentence, key: str, value: str) -> Sentence:
    """Return `sentence`, or a copy, in which the comment `key` has `value`."""
    if sentence.get_comment(key) == value:
        return sentence
    sentence, keys = sentence.copy(), [*map(get_comment_key, sentence.comments)]
    remove_comments(sentence, [key])
    sentence.comments.insert(keys.index(key) if key in keys else 0, f"# {key} = {value}")
    return sentence


def _validate_sentences(sentences: Sequence[Sentence], custom_labels: Collection[str]) -> None:
    """Raise `InputError` for what prevents training, and log the other problems as warnings."""
    errors = []
    for sentence in sentences:
        try:
            _validate_annotation(sentence)
        except InputError as error:
            errors.append(error)
    if errors:
        first, lines = errors[0], [error.line or 0 for error in errors[1:]]
        others = f" (other sentences have errors at {format_line_numbers(lines)})" if lines else ""
        raise InputError(first.cause + others + _CHECK_HINT, first.path, first.line)
    checker, problems = GuidelineChecker(), list[InputError]()
    for sentence in validate_labels(sentences, custom_labels):
        for row in sentence.rows:
            problems += (sentence.create_error(cause, row) for cause in find_value_problems(row))
        problems += checker.find_problems(sentence)
    for problem in problems[:MAX_WARNINGS]:
        log_warning(problem.cause, problem.path, problem.line)
    if (count := len(problems) - MAX_WARNINGS) > 0:
        log_warning(f"{count:,} more problems; `udgraft treebank check` lists them", problem.path)


def _validate_annotation(sentence: Sentence) -> None:
    for word in sentence.words:
        for column, value in (("UPOS", word.upos), ("HEAD", word.head), ("DEPREL", word.deprel)):
            if value in (BLANK, None):
                hint = f"fill it in, or mark the sentence `# {CHECKED_COMMENT} = no`"
                raise sentence.create_error(f"{column} is missing; {hint}", word)
    validate_tree(sentence)
    for word in sentence.words:
        if (word.head == 0) != (strip_subtype(word.deprel) == ROOT_RELATION):
            message = f"HEAD is {word.head} and DEPREL {word.deprel!r}, but `root` goes with HEAD 0"
            raise sentence.create_error(message, word)


def _select_replacement(stored: Sentence, submitted: Sentence) -> Sentence | None:
    """Return what replaces `stored`, or None. Only `# checked = no` revokes a checked tree."""
    if is_checked(submitted) or not is_checked(stored) or submitted.get_comment(CHECKED_COMMENT):
        return submitted
    has_same_tree = compute_checksums(stored).arcs == compute_checksums(submitted).arcs
    return mark_checked(submitted) if has_same_tree else None


def _check_versions_agree(first: Sentence, second: Sentence) -> None:
    has_same_status = is_checked(first) == is_checked(second)
    if has_same_status and compute_checksums(first) != compute_checksums(second):
        raise second.create_error(f"is corrected differently in {format_origin(first)}; keep one")


def _are_texts_similar(first: str, second: str) -> bool:
    """Return whether the texts differ only by a typo, or by a split or a join of sentences."""
    if first in second or second in first:
        return True
    first, second = first[:MAX_COMPARED_CHARACTERS], second[:MAX_COMPARED_CHARACTERS]
    return SequenceMatcher(None, first, second, autojunk=False).ratio() >= MIN_TEXT_OVERLAP
