"""The label inventories of a model in training, which its gold sentences extend."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from udgraft.data.sources import TreebankFiles
from udgraft.parser.inventory import LabelInventory, extend_inventory
from udgraft.parser.tokenization import SubwordSplitter
from udgraft.treebank.files import read_conllu_files
from udgraft.treebank.review import ReviewStatus, get_review_status
from udgraft.treebank.sentence import Sentence

_GOLD_STATUSES = (ReviewStatus.CHECKED, ReviewStatus.UNMARKED)


def extend_inventories(
    inventories: Mapping[str, LabelInventory],
    treebanks: Iterable[TreebankFiles],
    splitter: SubwordSplitter,
) -> dict[str, LabelInventory]:
    """Return `inventories` with the labels of the gold sentences in `treebanks` added.

    `splitter` identifies the language of each sentence in a file whose name has none.
    """
    gold: dict[str | None, list[Sentence]] = defaultdict(list)
    for treebank in treebanks if inventories else ():
        code = treebank.text_language or None
        if code is None or code in inventories:
            for sentence in read_conllu_files(treebank.paths):
                if get_review_status(sentence) not in _GOLD_STATUSES:
                    continue
                if (language := splitter.resolve_language(sentence.forms, code)) in inventories:
                    gold[language].append(sentence)
    return {code: extend_inventory(each, gold[code]) for code, each in inventories.items()}
