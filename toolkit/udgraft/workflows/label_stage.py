"""The stage that stores a language's label inventory, and its lookup for a student."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from udgraft.data.sources import TreebankFiles
from udgraft.data.word_lists import list_tag_hints
from udgraft.errors import InputError
from udgraft.io.files import path_exists
from udgraft.io.logging import log_warning, logger
from udgraft.parser.metadata import INVENTORIES_FILE, read_model_metadata
from udgraft.projection.corpora import WordListFiles, find_word_lists, read_word_lists
from udgraft.runs.recipe import Recipe
from udgraft.text.corpora import sample_raw_text
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language
from udgraft.workflows.graph import StageContext, StageGraph
from udgraft.workflows.text_stages import TargetData, TextInputStage, add_language_stage

if TYPE_CHECKING:
    from udgraft.parser.inventory import LabelInventory

LABELS_DIRECTORY = "labels"
MAX_PARSED_SENTENCES = 500
MAX_VOCABULARY_SENTENCES = 10_000


class LabelStage(TextInputStage, frozen=True):
    """Combines the labels that the text supports with the user's label file and word lists."""

    kind = "labels"
    settings = ("seed", "text")
    outputs = (INVENTORIES_FILE,)

    teacher: Path
    parsed: Path | None  # the teacher's parses, or None to infer no restriction
    label_file: Path | None
    word_lists: list[WordListFiles]

    def check_inputs(self) -> None:
        from udgraft.parser.inventory import LabelInventory, apply_label_file

        if self.label_file:
            apply_label_file(LabelInventory(), self.label_file)

    def run(self, context: StageContext) -> None:
        from udgraft.parser.inventory import (
            add_tag_hints,
            apply_label_file,
            load_model_inventories,
            save_inventories,
        )

        inventory = load_model_inventories(self.teacher).get(self.language)
        inventory = inventory or self._infer_inventory(context)
        hints = list_tag_hints(read_word_lists(self.word_lists))
        inventory = add_tag_hints(inventory, hints)
        if self.label_file:
            inventory = apply_label_file(inventory, self.label_file)
        if inventory.features is not None:
            names = {x.partition("=")[0] for xs in inventory.features.values() for x in xs}
            logger.info(
                "Features of %s: %s.", self.language_name, ", ".join(sorted(names)) or "none"
            )
        save_inventories(context.directory / INVENTORIES_FILE, {self.language: inventory})

    def _infer_inventory(self, context: StageContext) -> LabelInventory:
        from udgraft.augment.label_support import infer_inventory
        from udgraft.parser.inventory import LabelInventory

        if not self.parsed:
            return LabelInventory()
        # With the run's own context, the filter would evict the teacher from the cache.
        sentence_filter = self.create_filter(StageContext(context.directory, context.process_group))
        raw_texts = self.segmenter_data.raw
        sample = sample_raw_text(raw_texts, sentence_filter, 0, MAX_VOCABULARY_SENTENCES)
        return infer_inventory(
            islice(read_conllu(self.parsed), MAX_PARSED_SENTENCES),
            (form for sentence in sample.em_sentences for form in sentence.forms),
            read_model_metadata(self.teacher).labels["lemma"],
        )


def add_label_stage(
    graph: StageGraph,
    data: TargetData,
    recipe: Recipe,
    language: Language,
    teacher: Path,
    parsed: Path | None,
) -> Path | None:
    """Add the inventory of `language` and return its path, or None if nothing would restrict it.

    `parsed` is None if no labels are to be inferred; the word lists then give no tags either.
    """
    label_file = find_label_file(data.directory, language)
    if not (parsed or label_file):
        return None
    stage = LabelStage(
        **LabelStage.get_shared_fields(data, recipe, language),
        teacher=teacher,
        parsed=parsed,
        label_file=label_file,
        word_lists=find_word_lists(data.directory, language) if parsed else [],
    )
    return add_language_stage(graph, stage, language.code, "labels") / INVENTORIES_FILE


def find_label_file(data_directory: Path, language: Language) -> Path | None:
    """Return `labels/<lang>.toml`, named with any alias of `language`, if it exists."""
    directory = data_directory / LABELS_DIRECTORY
    labels = {path: path.name.partition(".")[0] for path in sorted(directory.glob("[!.]*"))}
    paths = language.select_best_matches(
        {
            path: label
            for path, label in labels.items()
            if path.name.lower() == f"{label.lower()}.toml"
        }
    )
    if len(paths) > 1:
        names = " and ".join(path.name for path in paths)
        raise InputError(f"{names} all match {language.name}; merge them", directory)
    for path in () if paths else language.select_best_matches(labels):
        log_warning(f"is not read; rename it to {language.code}.toml", path)
    return next(iter(paths), None)


def find_inventories(graph: StageGraph, treebanks: Iterable[TreebankFiles]) -> list[Path]:
    """Return the inventories with which the synthetic ones among `treebanks` were generated."""
    paths = []
    for treebank in (treebank for treebank in treebanks if treebank.is_synthetic):
        stored = treebank.paths[0].parent / "work" / treebank.text_language / INVENTORIES_FILE
        if name := graph.get_producer(treebank.paths[0]):
            paths.append(graph.stages[name].fields.get("inventory"))
        elif path_exists(stored):  # The trees are in the directory of a finished `augment` run.
            paths.append(stored)
    return [*map(Path, filter(None, paths))]
