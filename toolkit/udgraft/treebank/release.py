"""The names, README and licence file of a treebank directory in the layout of a UD release."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anyascii import anyascii

from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.treebank.catalogue import get_language_code
from udgraft.treebank.languages import UD_FILE_NAME, Language, resolve_language
from udgraft.treebank.sentence import BLANK, Sentence

PLACEHOLDER = "TODO"
LICENCE_PLACEHOLDER = (
    f"{PLACEHOLDER}: replace this file with the licence that you choose for the treebank.\n"
    "It must be compatible with the licence of the text.\n"
)
DEFAULT_NAME = "Main"

_DIRECTORY_NAME = re.compile(r"UD_(?P<language>[^-]+)-(?P<name>[A-Z][A-Za-z]*)")
_COLUMN_BY_KEY = {
    "Lemmas": "lemma", "UPOS": "upos", "XPOS": "xpos", "Features": "feats", "Relations": "deprel",
}  # fmt: skip
_MANUAL, _AUTOMATIC, _ABSENT = "manual native", "automatic with corrections", "not available"
_README_TEMPLATE = """\
# Summary

{title} is a treebank of {language} in the Universal Dependencies scheme.

# Introduction

TODO: state where the text comes from, how it was annotated, and whether it has whole documents.

The checked sentences are split as UD recommends: below 20,000 words all are test data; above,
test has at least 10,000 words and dev a tenth of the rest. A sentence with the comment
`# synthetic` is a parser's unchecked output, and is never in dev or test.

# Acknowledgments

TODO: name the annotators, the authors of the text, and any paper to cite.

# Changelog

* TODO: the date and version of the first release

<pre>
=== Machine-readable metadata (DO NOT REMOVE!) ================================
Data available since: TODO
License: TODO
Includes text: yes
Parallel: no
Genre: TODO
Lemmas: manual native
UPOS: manual native
XPOS: manual native
Features: manual native
Relations: manual native
Contributors: TODO
Contributing: here
Contact: TODO
===============================================================================
</pre>
"""


@dataclass(frozen=True)
class Release:
    """A treebank's identity. `metadata` has the README values that the user gave, by key."""

    language: Language
    name: str
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def repository_name(self) -> str:
        words = re.findall("[A-Za-z]+", anyascii(self.language.name.partition(" (")[0]))
        return f"UD_{'_'.join(words)}-{self.name}"

    def format_file_name(self, suffix: str) -> str:
        """Return a name such as `mt_main-ud-test.conllu` for the `suffix` "ud-test"."""
        code = self.language.treebank_code.replace("_", "")
        return f"{code}_{self.name.lower()}-{suffix}.conllu"

    def format_readme(self, previous: str | None, sentences: Collection[Sentence]) -> str:
        """Return the `previous` README, or a new one, with the metadata of `sentences`.

        A value that the user has changed, such as "converted from manual", is retained.
        """
        title = self.repository_name.replace("_", " ")
        text = previous or _README_TEMPLATE.format(title=title, language=self.language.name)
        prose, heading, block = text.rpartition("=== Machine-readable metadata")
        sources = {key: _describe_column(c, sentences) for key, c in _COLUMN_BY_KEY.items()}

        def update_line(match: re.Match[str]) -> str:
            key, value = match.groups()
            if key in sources and (
                value in (_MANUAL, _AUTOMATIC, _ABSENT) or sources[key] == _AUTOMATIC
            ):
                value = sources[key]
            return f"{key}: {' '.join(self.metadata.get(key, value).split())}"

        return (
            prose + heading + re.sub(r"(?m)^([\w ]+): (.*)", update_line, block)
            if heading
            else text
        )


def is_release_file(path: Path) -> bool:
    """Return whether `path` is a split in a directory with a release's README and licence file."""
    is_split = UD_FILE_NAME.fullmatch(strip_compression_suffix(path))
    return bool(is_split) and all(any(path.parent.glob(f"{n}.*")) for n in ("README", "LICENSE"))


def identify_release(
    directory: Path,
    sentences: Sequence[Sentence],
    language_label: str | None,
    name: str | None,
    metadata: Mapping[str, str],
) -> Release:
    """Return the identity from the arguments, or else from `directory` or the input file names."""
    match = _DIRECTORY_NAME.fullmatch(directory.resolve().name)
    name = name or (match["name"] if match else DEFAULT_NAME)
    if not re.fullmatch("[A-Z][A-Za-z]*", name):
        raise InputError(f"--name {name!r} must be English letters, the first in upper case")
    codes = {*map(_get_file_language, sentences)} - {""}
    if len(codes) > 1:
        raise InputError(f"the files are of several languages: {', '.join(sorted(codes))}")
    if not (label := language_label or next(iter(codes), match and match["language"])):
        raise InputError("the language is unknown; pass --lang, or -o UD_<Language>-<Name>")
    return Release(resolve_language(label), name, metadata)


def _get_file_language(sentence: Sentence) -> str:
    """Return the code in the name of a UD file or of `augment`'s `<code>.conllu`, or else ""."""
    path = sentence.path or Path()
    stem = path.name.partition(".")[0]
    has_code = sentence.is_synthetic and (sentence.get_comment("sent_id") or "").startswith(
        f"{stem}-"
    )
    return get_language_code(path) or (stem if has_code else "")


def _describe_column(column: str, sentences: Collection[Sentence]) -> str:
    if all(getattr(word, column) == BLANK for sentence in sentences for word in sentence.words):
        return _ABSENT
    return _AUTOMATIC if any(sentence.is_synthetic for sentence in sentences) else _MANUAL
