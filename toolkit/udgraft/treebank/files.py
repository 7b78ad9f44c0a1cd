"""Listing, reading and writing sets of CoNLL-U files, and keeping their sentence IDs unique."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.files import (
    STANDARD_STREAM,
    check_output_is_not_input,
    compute_fingerprint,
    read_lines,
    strip_compression_suffix,
    write_text,
)
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import BLANK, Sentence

_SPLITS = ("train", "dev", "test")
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_WORD_LINE_START = re.compile(r"\n[0-9]+\t(_\t)?")
_LINES_PER_SCAN = 10_000


def list_conllu_files(path: Path) -> list[Path]:
    """Return the CoNLL-U files in a directory, ordered train, dev, test, other; or `[path]`."""
    if not path.is_dir():
        return [path]
    file_by_name: dict[str, Path] = {}
    for file in sorted(path.iterdir()):
        name = strip_compression_suffix(file)
        if name.lower().endswith((".conllu", ".conllup")) and not name.startswith("."):
            file_by_name.setdefault(name, file)  # A file and its compressed copy count once.
    if not file_by_name:
        raise InputError("the directory contains no .conllu files", path)

    def get_split_index(file: Path) -> int:
        splits = _SPLIT_IN_NAME.findall(file.name.lower())
        return _SPLITS.index(splits[-1]) if splits else len(_SPLITS)

    return sorted(file_by_name.values(), key=get_split_index)


def list_distinct_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, with directories expanded and duplicates removed."""
    return [*{file.resolve(): file for path in paths for file in list_conllu_files(path)}.values()]


def read_conllu_files(paths: Iterable[Path], *, lenient: bool = False) -> Iterator[Sentence]:
    return (sentence for path in paths for sentence in read_conllu(path, lenient=lenient))


def is_file_without_text(path: Path) -> bool:
    """Return whether most words in `path` have the FORM `_`, as in a copyright-masked treebank."""
    # A scan of the second column is several times faster than parsing, and clears most files.
    is_masked: Counter[bool] = Counter()
    for lines in batched(read_lines(path), _LINES_PER_SCAN, strict=False):
        is_masked.update(map(bool, _WORD_LINE_START.findall("\n" + "".join(lines))))
    if is_masked[True] <= is_masked[False]:
        return False
    is_masked = Counter(form == BLANK for sentence in read_conllu(path) for form in sentence.forms)
    return is_masked[True] > is_masked[False]


def write_editable_files(
    texts_by_path: Mapping[Path, Sequence[str]], inputs: Sequence[Path], *, overwrite: bool
) -> None:
    """Write the texts of each path in order, or raise `InputError` before writing any.

    An input is never replaced, and a file with other contents only with `overwrite`.
    """
    for path in texts_by_path:
        check_output_is_not_input(path, inputs)
    for path, texts in texts_by_path.items():
        has_contents = path != STANDARD_STREAM and path.is_file() and path.stat().st_size
        if has_contents and not overwrite and "".join(read_lines(path)) != "".join(texts):
            message = "exists with other contents, which may be corrections"
            raise InputError(f"{message}; write elsewhere, or pass --overwrite", path)
    for path, texts in texts_by_path.items():
        with write_text(path) as stream:
            stream.writelines(texts)


def get_comment_key(comment: str) -> str:
    """Return the key of `comment`: `text` for `# text = ...`, `newdoc` for `# newdoc id = 7`."""
    return comment[1:].partition("=")[0].strip().removesuffix(" id")


def format_origin(sentence: Sentence) -> str:
    """Return the source file and line of `sentence` as a valid comment value."""
    location = f"{sentence.path or STANDARD_STREAM}, line {sentence.line}"
    printable = location.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", " ".join(printable.split()))


def compute_sentence_id(sentence: Sentence) -> str:
    """Return the `sent_id` of `sentence`, or a hash of its forms if it has none."""
    return sentence.get_comment("sent_id") or compute_fingerprint(sentence.forms)[:12]


class SentenceIdAllocator:
    """Allocates `sent_id` values that are unique within one file."""

    def __init__(self) -> None:
        self._use_counts: Counter[str] = Counter()

    def allocate_valid_id(self, requested_id: str) -> str:
        """Return a unique ID like `requested_id`, without whitespace or a second slash."""
        valid_id = re.sub(r"\s+", "_", unicodedata.normalize("NFC", requested_id))
        return self.allocate_id(valid_id.replace("/", "_", max(valid_id.count("/") - 1, 0)))

    def allocate_id(self, sentence_id: str) -> str:
        """Return `sentence_id`, with a suffix such as `~2` if it is already allocated."""
        self._use_counts[sentence_id] += 1
        while self._use_counts[sentence_id] > 1:
            sentence_id = f"{sentence_id}~{self._use_counts[sentence_id]}"
            self._use_counts[sentence_id] += 1
        return sentence_id


def deduplicate_sentence_ids(sentences: Iterable[Sentence]) -> Iterator[Sentence]:
    """Yield `sentences`, adding a numeric suffix to each repeated `sent_id`."""
    allocator = SentenceIdAllocator()
    for sentence in sentences:
        old_id = sentence.get_comment("sent_id")
        if old_id and (new_id := allocator.allocate_id(old_id)) != old_id:
            sentence.comments = [
                f"# sent_id = {new_id}" if get_comment_key(comment) == "sent_id" else comment
                for comment in sentence.comments
            ]
        yield sentence
