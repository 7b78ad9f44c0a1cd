"""Raw text that the user has tokenized: lines of tokens (`text.layout=tokens`), or CoNLL-U."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from udgraft.io.files import read_lines
from udgraft.text.analyser import Analyser
from udgraft.text.layout import Layout, reject_table
from udgraft.text.segmenters import Segmenter
from udgraft.text.tokenization import Span, find_whitespace_token_spans, normalize_line
from udgraft.text.trained.corrections import GoldSegmentation, extract_segmentation
from udgraft.treebank.conllu import has_conllu_suffix, read_conllu
from udgraft.treebank.sentence import Sentence, reconstruct_text

MAX_GOLD_SENTENCES = 2000


class WhitespaceSegmenter(Segmenter):
    """Splits text at spaces only."""

    def find_tokens(self, text: str) -> list[Span]:
        return find_whitespace_token_spans(text)


class LookupSegmenter(Segmenter):
    """Returns the tokens and words of known `sentences`, and applies `fallback` to other text."""

    def __init__(self, fallback: Segmenter, sentences: Iterable[Sentence]):
        super().__init__(fallback.language, fallback.orthography)
        self._fallback = fallback
        self._by_text: dict[str, GoldSegmentation] = {}
        for gold in filter(None, map(extract_segmentation, sentences)):
            self._by_text.setdefault(gold.text, gold)
        self._words_by_forms = {tuple(gold.forms): gold.words for gold in self._by_text.values()}

    def find_tokens(self, text: str) -> list[Span]:
        gold = self._by_text.get(text)
        return gold.tokens if gold else self._fallback.find_tokens(text)

    def find_sentence_starts(self, text: str, tokens: Sequence[Span]) -> list[int]:
        return self._fallback.find_sentence_starts(text, tokens)

    def split_multiword_tokens(
        self, forms: Sequence[str], analyser: Analyser | None = None
    ) -> list[Sequence[str]]:
        words = self._words_by_forms.get(tuple(forms))
        return [*words] if words else self._fallback.split_multiword_tokens(forms, analyser)


def retain_user_tokens(segmenter: Segmenter, paths: Sequence[Path], layout: Layout) -> Segmenter:
    """Return a segmenter that reproduces the user's tokens of the raw text in `paths`, if any."""
    if layout == "tokens":
        segmenter = WhitespaceSegmenter(segmenter.language, segmenter.orthography)
    if conllu_paths := [*filter(has_conllu_suffix, paths)]:
        return LookupSegmenter(segmenter, (s for path in conllu_paths for s in read_conllu(path)))
    return segmenter


def read_text_lines(path: Path) -> Iterator[str]:
    """Stream the lines of raw text. Those of a CoNLL-U file are its sentences' texts."""
    if has_conllu_suffix(path):
        return (f"{reconstruct_text(sentence)}\n" for sentence in read_conllu(path))
    return read_lines(path)


def read_raw_lines(paths: Iterable[Path], layout: Layout) -> Iterator[str]:
    """Stream the normalized, non-empty lines of `paths`. Layout "auto" rejects a table."""
    for path in paths:
        lines = read_text_lines(path)
        if layout == "auto" and not has_conllu_suffix(path):
            lines = reject_table(lines, path, "text.layout=")
        yield from filter(None, map(normalize_line, lines))


def read_tokenized_sentences(
    paths: Iterable[Path], remove_leaks: Callable[[Iterable[str]], Iterator[str]]
) -> Iterator[Sentence]:
    """Stream the first sentences of each CoNLL-U file in `paths` that `remove_leaks` retains."""
    for path in filter(has_conllu_suffix, paths):
        sentences = [*islice(read_conllu(path), MAX_GOLD_SENTENCES)]
        texts = [normalize_line(reconstruct_text(sentence)) for sentence in sentences]
        retained = {*remove_leaks(texts)}
        yield from (s for s, text in zip(sentences, texts, strict=True) if text in retained)
