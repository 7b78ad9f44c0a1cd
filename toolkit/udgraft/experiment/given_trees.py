"""The stage that admits a user's own synthetic treebank to an experiment's arm."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from udgraft.errors import InputError
from udgraft.io.logging import format_count, log_warning
from udgraft.parser.batching import check_sentence_length
from udgraft.parser.metadata import MIN_DISTINCTIVE_WORDS, hash_sentence
from udgraft.runs.records import Json
from udgraft.text.filtering import LeakFilter
from udgraft.treebank.conllu import read_conllu, write_conllu
from udgraft.treebank.labels import validate_labels
from udgraft.treebank.sentence import Sentence, reconstruct_text, strip_subtype
from udgraft.treebank.structure import validate_tree
from udgraft.workflows.graph import Stage, StageContext

GIVEN_METHOD = "given"
# No synthetic treebank reproduces this fraction of the gold trees of its sentences exactly.
MAX_GOLD_FRACTION = 0.9
MIN_GOLD_COUNT = 5


class GivenTreesStage(Stage, frozen=True):
    """Copies the valid trees of a file that overlap no dev or test sentence."""

    kind = "given"
    settings = ("augment.sentences", "data.custom_labels")

    language: str
    treebank: Path
    held_out: list[Path]
    gold: list[Path]  # the language's training sets

    def get_outputs(self, directory: Path) -> list[Path]:
        return [directory / f"{self.language}.conllu"]

    def run(self, context: StageContext) -> Json:
        limit, trees, leak_count = self.recipe.augment.sentences, list[Sentence](), 0
        leak_filter = LeakFilter.from_files(self.held_out)
        for sentence, is_leak in leak_filter.mark_leaks(self._read_trees(), reconstruct_text):
            leak_count += is_leak
            if not is_leak:
                trees.append(sentence)
            if len(trees) == limit:
                break
        if not trees:
            raise InputError("has no sentence that is outside the dev and test sets", self.treebank)
        trees = [*validate_labels(trees, self.recipe.data.custom_labels)]
        self._check_not_gold(trees)
        if leak_count:
            count = format_count(leak_count, "sentence")
            log_warning(f"dropped {count} for overlap with a dev or test set", self.treebank)
        if len(trees) < limit:
            message = f"has {len(trees):,} usable trees, and the other arms may have {limit:,}"
            log_warning(message, self.treebank)
        return {"trees": write_conllu(self.get_outputs(context.directory)[0], trees)}

    def _read_trees(self) -> Iterator[Sentence]:
        for sentence in read_conllu(self.treebank):
            check_sentence_length(sentence)
            validate_tree(sentence, partial=True)
            if not sentence.is_synthetic:
                sentence.comments.append(f"# synthetic = {GIVEN_METHOD}")
            yield sentence

    def _check_not_gold(self, trees: list[Sentence]) -> None:
        """Raise `InputError` if `trees` are copies of gold trees, which would flatter the arm."""

        def get_arcs(sentence: Sentence) -> list[tuple[int | None, str]]:
            return [(word.head, strip_subtype(word.deprel)) for word in sentence]

        arcs = {hash_sentence(s): get_arcs(s) for s in trees if len(s) >= MIN_DISTINCTIVE_WORDS}
        is_copy = [
            arcs[key] == get_arcs(sentence)
            for sentence in chain.from_iterable(map(read_conllu, self.gold))
            if (key := hash_sentence(sentence)) in arcs
        ]
        if sum(is_copy) >= max(MIN_GOLD_COUNT, MAX_GOLD_FRACTION * len(is_copy)):
            message = f"is not synthetic: {sum(is_copy):,} trees equal those of a gold training set"
            raise InputError(message, self.treebank)
