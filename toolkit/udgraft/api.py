"""The Python API: load a model, parse, score."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from io import StringIO
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import conllu

from udgraft.errors import InputError
from udgraft.evaluation import scores
from udgraft.runs.defaults import Decoder, ParsingPrecision
from udgraft.text.layout import Layout
from udgraft.text.pipeline import Pipeline
from udgraft.text.reading import detect_conllu
from udgraft.treebank.conllu import format_sentence, parse_conllu, read_conllu, write_conllu
from udgraft.treebank.sentence import Row, Sentence

if TYPE_CHECKING:
    import torch

FilePath = str | PathLike[str]
Parsable = str | Sequence[str] | Sentence | conllu.TokenList


class Parser:
    """A trained model with its pipeline. `load` describes the arguments."""

    def __init__(
        self,
        model: FilePath,
        decoder: Decoder | None = None,
        precision: ParsingPrecision = "auto",
        pipeline: dict[str, str] | None = None,
        device: str | torch.device | None = None,
        lang: str | None = None,
    ):
        # Reading, writing and scoring must not import torch.
        from udgraft.data.hub import resolve_model
        from udgraft.parser.device import resolve_device
        from udgraft.parser.metadata import load_pipeline
        from udgraft.workflows.parse import (
            configure_pipeline,
            load_predictor_on_device,
            resolve_parsing_language,
        )

        _check_choice("decoder", decoder or "mst", Decoder)
        _check_choice("precision", precision, ParsingPrecision)
        directory = resolve_model(model)
        stored_pipeline = load_pipeline(directory).override_settings(pipeline or {})
        self._predictor = load_predictor_on_device(
            directory, resolve_device(device), decoder, precision
        )
        self._language = resolve_parsing_language(self._predictor, lang)
        self._pipeline = configure_pipeline(stored_pipeline, self._predictor, self._language)

    def parse(
        self,
        sentences: str | Sentence | Iterable[Parsable],
        confidence: bool = False,
        layout: Layout = "auto",
    ) -> list[Sentence]:
        """Parse sentences, each a text, a list of words, a `Sentence` or a `conllu.TokenList`.

        A bare string is read like a file, in the given `layout`. The arguments are not changed.
        """
        return [*self.stream(sentences, confidence, layout)]

    def segment(self, text: str, layout: Layout = "auto") -> Iterator[Sentence]:
        """Yield the sentences of `text`, tokenized but not parsed."""
        _check_choice("layout", layout, Layout)
        return self._pipeline.segment_text(StringIO(text, newline=None), layout)

    def stream(
        self,
        sentences: str | Sentence | Iterable[Parsable],
        confidence: bool = False,
        layout: Layout = "auto",
    ) -> Iterator[Sentence]:
        """Yield the results of `parse` lazily, in memory independent of the sentence count."""
        _check_choice("layout", layout, Layout)
        if isinstance(sentences, PathLike):
            raise InputError("is a path; pass its text, or `udgraft.read(path)`", Path(sentences))
        if isinstance(sentences, str):
            is_conllu, lines = detect_conllu(StringIO(sentences, newline=None))
            if is_conllu and layout == "auto":
                sentences = parse_conllu(lines)
            else:
                sentences = self._pipeline.segment_text(lines, layout)
        elif layout not in ("auto", "text"):
            raise InputError(f"layout={layout!r} requires a single string; join the lines first")
        elif isinstance(sentences, Sentence | conllu.TokenList):
            sentences = [sentences]
        converted = map(partial(_convert_to_sentence, pipeline=self._pipeline), sentences, count(1))
        return self._pipeline.annotate_sentences(
            converted,
            partial(self._predictor.parse, confidence=confidence, language=self._language),
        )


def load(
    model: FilePath,
    decoder: Decoder | None = None,
    precision: ParsingPrecision = "auto",
    pipeline: dict[str, str] | None = None,
    device: str | torch.device | None = None,
    lang: str | None = None,
) -> Parser:
    """Load a directory or a Hub model `owner/name`, without changing any setting of the process.

    `decoder` is "mst" or "eisner", and defaults to the model's. `pipeline` overrides `[pipeline]`
    settings, as in `{"upos": "input"}`. `device` defaults to the current GPU, or else the CPU.
    `lang` is the language of all input; by default each sentence's is identified.
    """
    return Parser(model, decoder, precision, pipeline, device, lang)


def read(path: FilePath) -> Iterator[Sentence]:
    """Yield the sentences of the CoNLL-U file `path`."""
    return read_conllu(Path(path))


def write(path: FilePath, sentences: Iterable[Sentence]) -> None:
    """Write `sentences` to the CoNLL-U file `path` atomically."""
    write_conllu(Path(path), sentences)


def score(
    gold: FilePath | Iterable[Sentence | conllu.TokenList],
    system: FilePath | Iterable[Sentence | conllu.TokenList],
) -> dict[str, scores.Score]:
    """Return the CoNLL 2018 metrics by name, with `precision`, `recall` and `f1` in percent."""
    gold_and_system = (
        read(source)
        if isinstance(source, str | PathLike)
        else map(_convert_to_sentence, source, count(1))
        for source in (gold, system)
    )
    return scores.score(*gold_and_system)


def to_token_list(sentence: Sentence) -> conllu.TokenList:
    """Convert `sentence` to the `conllu` type, in which FEATS and MISC are dictionaries."""
    return conllu.parse(format_sentence(sentence))[0]


def _render_sentence_html(sentence: Sentence) -> str | None:
    from udgraft.report.html import render_sentence

    return render_sentence(sentence)


Sentence.html_renderer = _render_sentence_html


def _check_choice(parameter: str, value: str, literal_type: Any) -> None:
    if value not in (choices := get_args(literal_type)):
        raise InputError(f"{parameter}={value!r} is not one of {', '.join(choices)}")


def _convert_to_sentence(
    item: Parsable, sentence_id: int, pipeline: Pipeline | None = None
) -> Sentence:
    if isinstance(item, Sentence):
        return item
    if isinstance(item, conllu.TokenList):
        return next(parse_conllu(item.serialize().split("\n"))) if item else Sentence([])
    if isinstance(item, str):
        sentence = (pipeline or Pipeline()).tokenize_line(item)
    else:
        if any(not form.strip() or {*form} & {*"\t\r\n"} for form in item):
            message = "a word is blank, or contains a tab or a line break"
            raise InputError(f"sentence {sentence_id}: {message}")
        rows = [Row(str(position), form) for position, form in enumerate(item, 1)]
        sentence = Sentence(rows, [f"# text = {' '.join(item)}"])
    sentence.comments.insert(0, f"# sent_id = {sentence_id}")
    return sentence
