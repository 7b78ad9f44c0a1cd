"""Seeded samples of a treebank, for training, review or a second annotation."""

import heapq
import random
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from udgraft.treebank.annotation import keep_columns
from udgraft.treebank.files import SentenceIdAllocator, format_origin, get_comment_key
from udgraft.treebank.sentence import (
    Row,
    Sentence,
    get_surface_tokens,
    normalize_form,
    strip_subtype,
)

# These comments depend on adjacent sentences, which a sample omits.
_DROPPED_COMMENTS = ("newdoc", "newpar", "parallel_id", "sampled_from")


@dataclass(frozen=True)
class WordFilter:
    """Case-insensitive conditions on one word. An empty collection matches every word."""

    forms: Collection[str] = ()
    tags: Collection[str] = ()
    relations: Collection[str] = ()  # `nmod` also matches `nmod:poss`.

    def matches_word(self, word: Row) -> bool:
        values = ([word.form], [word.upos], [word.deprel, strip_subtype(word.deprel)])
        return all(
            not allowed or {*map(normalize_form, allowed)} & {*map(normalize_form, actual)}
            for allowed, actual in zip((self.forms, self.tags, self.relations), values, strict=True)
        )


def draw_sample(
    sentences: Iterable[Sentence],
    size: int,
    seed: int,
    word_filter: WordFilter,
    excluded: Iterable[Sentence] = (),
) -> tuple[list[Sentence], int]:
    """Return up to `size` eligible sentences in input order, and the number of eligible ones.

    A sentence is eligible if a word matches `word_filter` and its text is not in `excluded`.
    For one `seed`, a larger sample contains every smaller one.
    """
    generator, excluded_texts = random.Random(seed), set(map(get_unspaced_text, excluded))
    heap: list[tuple[float, int, Sentence]] = []
    eligible_count = 0
    for sentence in sentences:
        is_excluded = excluded_texts and get_unspaced_text(sentence) in excluded_texts
        if not is_excluded and any(map(word_filter.matches_word, sentence.words)):
            eligible_count += 1
            heapq.heappush(heap, (generator.random(), eligible_count, sentence))
            if len(heap) > size:
                heapq.heappop(heap)
    allocator = SentenceIdAllocator()
    heap.sort(key=lambda entry: entry[1])
    return [_mark_sampled(sentence, allocator) for _, _, sentence in heap], eligible_count


def sample_words(
    sentences: Iterable[Sentence], word_count: int, generator: random.Random
) -> list[Sentence]:
    """Return a reservoir sample of `sentences` that just reaches `word_count` words."""
    heap: list[tuple[float, int, Sentence]] = []
    sampled_word_count = 0
    for index, sentence in enumerate(sentences):
        heapq.heappush(heap, (generator.random(), index, sentence))
        sampled_word_count += len(sentence.words)
        while sampled_word_count - len(heap[0][2].words) >= word_count:
            sampled_word_count -= len(heapq.heappop(heap)[2].words)
    return [sentence for _, _, sentence in heap]


def remove_annotation(sentence: Sentence) -> Sentence:
    """Return a copy of `sentence` with only its comments, tokens and `SpaceAfter`."""
    unannotated = keep_columns((), sentence)
    for row, original in zip(unannotated.rows, sentence.rows, strict=True):
        row.set_misc("SpaceAfter", original.get_misc("SpaceAfter"))
    unannotated.rows = [row for row in unannotated.rows if row.is_word or row.span]
    return unannotated


def get_unspaced_text(sentence: Sentence) -> str:
    """Return the text without whitespace, which is independent of tokenization."""
    text = "".join(token.form for token in get_surface_tokens(sentence))
    return unicodedata.normalize("NFC", "".join(text.split()))


def _mark_sampled(sentence: Sentence, allocator: SentenceIdAllocator) -> Sentence:
    sentence_id = sentence.get_comment("sent_id")
    comments = [
        f"# sent_id = {allocator.allocate_valid_id(sentence_id)}"
        if get_comment_key(comment) == "sent_id" and sentence_id
        else comment
        for comment in sentence.comments
        if get_comment_key(comment) not in _DROPPED_COMMENTS
    ]
    return Sentence(sentence.rows, [*comments, f"# sampled_from = {format_origin(sentence)}"])
