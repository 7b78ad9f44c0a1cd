"""The spaCy component `udgraft`, which spaCy finds through an entry point."""

import shutil
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, batched, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from unicodedata import normalize

import numpy as np
import regex
from spacy.language import Language
from spacy.parts_of_speech import IDS as SPACY_TAGS  # type: ignore[import-not-found]
from spacy.tokens import Doc, Token

from udgraft.errors import InputError
from udgraft.io.files import write_atomically
from udgraft.treebank.sentence import BLANK, Row, Sentence, get_surface_tokens

# spaCy imports this module in every program, so the parser is imported only when it is used.
if TYPE_CHECKING:
    from udgraft.api import Parser

MODEL_DIRECTORY = "model"
_SPACE = regex.compile(r"[\s\x00\x1c-\x1f\p{Cf}]+")
# The segmenter drops or rejects these: NUL, and a format character that is not part of a word.
_SEPARATOR = regex.compile(
    r"[\x00\x1c-\x1f\u200b]|(?<![^\s\x00\x1c-\x1f\u200b\p{Cf}])\p{Cf}"
    r"|[\u00ad\u2060\ufeff\p{Bidi_Control}](?![\p{L}\p{N}])"
    r"|(?<![\p{L}\p{N}])[\u00ad\u2060\ufeff\p{Bidi_Control}]"
)

Span = tuple[int, int]
# For each word of a sentence, the index of its token. Words of a multiword token may share one.
TokenIndices = list[int]


class ParserComponent:
    """Sets the tags, lemmas, trees and sentences of a `Doc`.

    With `tokens="udgraft"` it returns a new `Doc` of the same text, in the model's tokenization.
    `model` is loaded on first use, since `from_disk` replaces it with the stored copy.
    """

    def __init__(self, model: str | Path, tokens: str, load_options: dict[str, Any]):
        self._model, self._load_options = model, load_options
        self._retokenizes = tokens == "udgraft"

    @cached_property
    def parser(self) -> Parser:
        from udgraft.api import load

        return load(self._model, **self._load_options)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the parser, which each process of `nlp.pipe(n_process=...)` loads for itself."""
        return {key: value for key, value in vars(self).items() if key != "parser"}

    def __call__(self, doc: Doc) -> Doc:
        return next(self.pipe([doc]))

    def pipe(self, docs: Iterable[Doc], batch_size: int = 1000) -> Iterator[Doc]:
        """Yield the annotated `docs`. The sentences of `batch_size` documents share batches."""
        prepare_doc = self._retokenize_doc if self._retokenizes else self._split_sentences
        for batch in batched(docs, batch_size, strict=False):
            prepared = [*map(prepare_doc, batch)]
            parsed = self.parser.stream(s for _, sentences, _ in prepared for s in sentences)
            for doc, _, indices in prepared:
                _annotate_doc(doc, [*islice(parsed, len(indices))], indices)
                yield doc

    def to_disk(self, path: str | Path, exclude: Iterable[str] = ()) -> None:
        from udgraft.data.hub import resolve_model

        source, destination = resolve_model(self._model), Path(path, MODEL_DIRECTORY)
        if source.resolve() != destination.resolve():
            with write_atomically(destination) as temporary:
                shutil.copytree(source, temporary, copy_function=shutil.copyfile)

    def from_disk(self, path: str | Path, exclude: Iterable[str] = ()) -> Self:
        self._model = Path(path, MODEL_DIRECTORY).resolve()
        vars(self).pop("parser", None)
        return self

    def _segment_text(self, text: str) -> tuple[list[Sentence], list[list[Span]]]:
        """Return the sentences of `text`, and the spans in `text` of their surface tokens."""
        text = _SEPARATOR.sub(" ", text)
        sentences = [*self.parser.segment(text, layout="prose")]
        tokens = [*map(get_surface_tokens, sentences)]
        spans = _find_spans(text, [token.form for group in tokens for token in group])
        return sentences, [[*islice(spans, len(group))] for group in tokens]

    def _split_sentences(self, doc: Doc) -> tuple[Doc, list[Sentence], list[TokenIndices]]:
        """Group the tokens of `doc` by its own sentence boundaries, or else by the model's."""
        tokens = [token for token in doc if not _is_space(token.text)]
        if doc.has_annotation("SENT_START"):
            offsets = [sentence.start_char for sentence in doc.sents]
        else:
            offsets = [spans[0][0] for spans in self._segment_text(doc.text)[1]]
        starts = [token.idx for token in tokens]
        bounds = sorted({0, len(tokens), *(bisect_left(starts, offset) for offset in offsets)})
        groups = [tokens[start:end] for start, end in pairwise(bounds)]
        sentences = [
            Sentence([_convert_token(token, word_id) for word_id, token in enumerate(group, 1)])
            for group in groups
        ]
        return doc, sentences, [[token.i for token in group] for group in groups]

    def _retokenize_doc(self, doc: Doc) -> tuple[Doc, list[Sentence], list[TokenIndices]]:
        """Return a new `Doc`. A multiword token is split only if its words spell it."""
        text, words, spaces, indices = doc.text, [], [], []
        sentences, sentence_spans = self._segment_text(text)
        offset = 0

        def append_token(start: int, end: int) -> int:
            nonlocal offset
            for word in filter(None, (text[offset:start], text[start:end])):
                words.append(word)
                spaces.append(False)
            offset = end
            if start < end and text[end : end + 1] == " ":
                spaces[-1], offset = True, end + 1
            return len(words) - 1

        for sentence, spans in zip(sentences, sentence_spans, strict=True):
            forms, token_indices = sentence.forms, []
            for token, (start, end) in zip(get_surface_tokens(sentence), spans, strict=True):
                parts = [forms[word_id - 1] for word_id in token.span or [int(token.id)]]
                if "".join(parts) == text[start:end]:
                    bounds = pairwise(accumulate(map(len, parts), initial=start))
                    token_indices += [append_token(*bound) for bound in bounds]
                else:
                    token_indices += [append_token(start, end)] * len(parts)
            indices.append(token_indices)
        append_token(len(text), len(text))
        result = Doc(doc.vocab, words, spaces, user_data=doc.user_data)
        result.cats, result._context = doc.cats, doc._context  # `as_tuples` uses `_context`.
        return result, sentences, indices


@Language.factory(
    "udgraft",
    default_config={"tokens": "spacy", "lang": None, "device": None, "precision": "auto"},
    assigns=[f"token.{name}" for name in ("pos", "morph", "lemma", "head", "dep", "is_sent_start")],
)
def create_component(
    nlp: Language,
    name: str,
    model: str,
    tokens: Literal["spacy", "udgraft"],
    lang: str | None,
    device: str | None,
    precision: str,
) -> ParserComponent:
    return ParserComponent(model, tokens, {"lang": lang, "device": device, "precision": precision})


def _is_space(text: str) -> bool:
    return bool(_SPACE.fullmatch(text))


def _convert_token(token: Token, word_id: int) -> Row:
    """Return a row with the token's annotation, which a model's pipeline may take as input."""
    columns = (token.lemma_, token.pos_, token.tag_, str(token.morph))
    lemma, upos, xpos, feats = (value or BLANK for value in columns)
    return Row(str(word_id), " ".join(token.text.split()), lemma, upos, xpos, feats)


def _find_spans(text: str, forms: Sequence[str]) -> Iterator[Span]:
    """Yield the span of each of `forms`, which spell `text` up to whitespace and normalization."""

    def measure_text(characters: str) -> int:
        return len(normalize("NFD", "".join(characters.split())))

    lengths = [*accumulate(map(measure_text, text), initial=0)]
    bounds = [*accumulate(map(measure_text, forms), initial=0)]
    if bounds[-1] != lengths[-1]:
        raise InputError(f"the model's tokens do not spell the text {text[:30]!r}...")
    for start, end in pairwise(bounds):
        yield bisect_right(lengths, start) - 1, bisect_left(lengths, end)


def _annotate_doc(doc: Doc, sentences: list[Sentence], indices: list[TokenIndices]) -> None:
    """Copy the annotation of `sentences`. A token of several words takes that of the highest."""
    heads: dict[int, tuple[int, str]] = {}
    for sentence, token_indices in zip(sentences, indices, strict=True):
        words = sentence.words
        for position in _sort_bottom_up(words):
            word, index = words[position], token_indices[position]
            token: Any = doc[index]  # spaCy's stubs lack `set_morph`.
            token.lemma_ = word.lemma
            token.pos_ = word.upos if word.upos in SPACY_TAGS else ""
            token.set_morph("" if word.feats == BLANK else word.feats)
            if word.head is not None:
                heads[index] = (
                    (token_indices[word.head - 1], word.deprel) if word.head else (index, "ROOT")
                )
    previous = indices[0][0] if indices else 0
    has_trees = bool(heads) or not indices
    for token in doc:
        if _is_space(token.text):  # As in spaCy's parser, it depends on the preceding word.
            token.pos_, token.lemma_ = "SPACE", token.text
            heads[token.i] = previous, "ROOT" if previous == token.i else "dep"
        else:
            previous = token.i
    if has_trees and heads:
        # `from_array` takes linear time, and derives the sentences. Offsets wrap around in uint64.
        offsets = np.array([heads[i][0] - i for i in range(len(doc))]).astype(np.uint64)
        labels = np.array([doc.vocab.strings.add(heads[i][1]) for i in range(len(doc))], np.uint64)
        values: Any = np.column_stack([offsets, labels])
        doc.from_array(["HEAD", "DEP"], values)
    elif not doc.has_annotation("DEP"):
        starts = {0, *(token_indices[0] for token_indices in indices[1:])}
        for token in doc:
            token.is_sent_start = token.i in starts


def _sort_bottom_up(words: list[Row]) -> list[int]:
    """Return the indices of `words`, deepest first."""
    dependents: list[list[int]] = [[] for _ in range(1 + len(words))]
    for index, word in enumerate(words):
        dependents[word.head or 0].append(index)
    order = dependents[0]
    for index in order:
        order += dependents[1 + index]
    return order[::-1]
