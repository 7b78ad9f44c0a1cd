"""The files on which a pipeline is trained, and the held-out sets that filter them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from math import hypot
from pathlib import Path

from udgraft.data.sources import TreebankFiles
from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import logger
from udgraft.runs.defaults import DEFAULT_DATA
from udgraft.runs.recipe import Recipe
from udgraft.text.corpora import list_raw_texts
from udgraft.text.filtering import LeakFilter, fold_spelling
from udgraft.text.pipeline import Pipeline, get_pipeline_input_files, uses_raw_text
from udgraft.text.pretokenized import read_text_lines
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language

# Language identification compares this many sentences, and returns this many languages.
IDENTIFICATION_SENTENCES = 200
IDENTIFIED_LANGUAGES = 3

_HELD_OUT_FILE_NAME = re.compile(r"(.*[-_.])?(dev|test)([-_.].*)?\.conllup?", re.IGNORECASE)


@dataclass(frozen=True)
class PipelineTrainingData:
    recipe: Recipe
    language: str
    treebanks: Sequence[Path]
    raw: Sequence[Path]
    held_out: Sequence[Path]  # Raw sentences that overlap these files are excluded.

    @classmethod
    def from_treebanks(
        cls,
        recipe: Recipe,
        trained_on: Sequence[TreebankFiles],
        language: Language | None = None,
        data: Path | None = None,
        held_out: Sequence[Path] = (),
    ) -> PipelineTrainingData:
        """Return the gold treebanks of `language` in `trained_on`, and its raw text in `data`.

        If `language` has no treebank and the model is monolingual, its treebanks are used instead.
        """
        gold = [treebank for treebank in trained_on if not treebank.is_synthetic]
        codes = {treebank.language for treebank in gold} - {""}
        single_code = codes.pop() if len(codes) == 1 else None
        code = language.code if language else single_code or ""
        matching = [treebank for treebank in gold if treebank.language in (code, "")]
        selected = matching or (gold if single_code else [])
        is_trained = recipe.pipeline.segmenter == "trained"
        treebanks = [path for treebank in selected for path in treebank.paths if is_trained]
        raw = []
        if data and language and uses_raw_text(recipe.pipeline):
            with suppress(InputError):  # A component that requires raw text raises its own error.
                raw = list_raw_texts(data, language)
        return cls(recipe, code, treebanks, raw, held_out if raw else [])

    def add_raw_text(
        self,
        raw: Sequence[Path],
        *,
        related_files: Sequence[Path] = (),
        held_out: Sequence[Path] = (),
        data_directory: Path | None = None,
    ) -> PipelineTrainingData:
        """Return a copy that trains on `raw`, filtered by `held_out` and by discovered test sets.

        The dev and test files are searched for beside `related_files`, and in `data_directory`,
        `./data` and any data directory that contains one of the files.
        """
        if not (raw and self.recipe.text.drop_leaks):
            return replace(self, raw=raw)
        treebanks = [*self.treebanks, *related_files]
        discovered = [
            *_find_sibling_held_out_files(treebanks),
            *_find_catalogue_held_out_files(raw, treebanks, self.language, data_directory),
        ]
        excluded = {path.resolve() for path in treebanks}
        paths = [*self.held_out, *held_out, *(p for p in discovered if p.resolve() not in excluded)]
        paths = [*{path.resolve(): path for path in paths}.values()]
        names = ", ".join(path.name for path in paths) or "none found"
        logger.info("Dev and test sets that are excluded from --raw: %s.", names)
        return replace(self, raw=raw, held_out=paths)

    @property
    def files(self) -> list[Path]:
        rule_files = get_pipeline_input_files(self.recipe.pipeline)
        return [*self.treebanks, *self.raw, *self.held_out, *rule_files]

    def train_pipeline(self) -> Pipeline:
        held_out = self.held_out if self.raw else []
        return Pipeline.train(
            self.recipe.pipeline,
            treebanks=self.treebanks,
            raw=self.raw,
            remove_leaks=LeakFilter.from_files(held_out).remove_leaks,
            language=self.language,
            seed=self.recipe.seed,
            layout=self.recipe.text.layout,
        )


def _find_sibling_held_out_files(treebanks: Sequence[Path]) -> list[Path]:
    return [
        path
        for directory in dict.fromkeys(treebank.parent for treebank in treebanks)
        for path in sorted(directory.glob("*"))
        if _HELD_OUT_FILE_NAME.fullmatch(strip_compression_suffix(path)) and path.is_file()
    ]


def _find_catalogue_held_out_files(
    raw: Sequence[Path], treebanks: Sequence[Path], code: str, data_directory: Path | None
) -> list[Path]:
    """Return the dev and test files for language `code` and for the languages closest to `raw`."""
    directories = [(data_directory or DEFAULT_DATA) / "ud"]
    for parents in (path.absolute().parents for path in (*raw, *treebanks)):
        directories += [parent / "ud" for parent in parents[:2]]
        if parents[0].name.startswith("UD_"):
            directories.append(parents[1])
    paths = []
    for catalogue in map(Catalogue, dict.fromkeys(path.resolve() for path in directories)):
        # In a cross-lingual recipe, the raw text is not in the treebank's language.
        languages = [language for path in raw for language in _identify_languages(path, catalogue)]
        for language in [*([catalogue.resolve_language(code)] if code else []), *languages]:
            paths += catalogue.get_held_out_files(language)
    return paths


def _identify_languages(raw_path: Path, catalogue: Catalogue) -> list[Language]:
    """Return the languages of the test sets most similar to `raw_path` in character trigrams."""
    if not catalogue.treebanks:
        return []
    raw_counts = _count_trigrams(filter(str.strip, read_text_lines(raw_path)))
    similarities: Counter[Language] = Counter()
    for treebank in catalogue.treebanks:
        for path in (treebank.test + treebank.dev)[:1]:
            counts = _count_trigrams("".join(sentence.forms) for sentence in read_conllu(path))
            product = sum(count * raw_counts[trigram] for trigram, count in counts.items())
            similarity = round(1000 * product / (hypot(*counts.values()) or 1))
            similarities[treebank.language] = max(similarities[treebank.language], similarity)
    return [language for language, _ in (+similarities).most_common(IDENTIFIED_LANGUAGES)]


def _count_trigrams(texts: Iterable[str]) -> Counter[str]:
    text = fold_spelling("".join(islice(texts, IDENTIFICATION_SENTENCES))[:100_000])
    return Counter(text[start : start + 3] for start in range(len(text) - 2))
