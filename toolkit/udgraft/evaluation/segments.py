"""Alignment of two files, by segments and then by words, and the diff of their aligned words.

Words are aligned as in the CoNLL 2018 shared task: by character span or, within multiword tokens,
by the longest common subsequence of their lower-cased forms.
The heads in a diff need not form trees.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Literal, NamedTuple

from udgraft.errors import InputError, format_location
from udgraft.treebank.sentence import Row, Sentence, get_surface_tokens, strip_subtype
from udgraft.treebank.structure import validate_tree

NO_HEAD = -1  # replaces a HEAD that is missing or out of range

_SPACES = re.compile("[ \u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]")  # Unicode category Zs

Difference = Literal["word", "head", "relation", "tag"]  # "word" marks an unaligned word.


def normalize_nfd(text: str) -> str:
    """Return `text` in NFD, which unlike NFC does not depend on token boundaries."""
    return unicodedata.normalize("NFD", text)


@dataclass(slots=True)
class Segment:
    """Consecutive sentences of one file, with word IDs that run from 1 across all of them."""

    sentences: list[Sentence] = field(default_factory=list)
    sentence_ends: list[int] = field(default_factory=list)  # character offsets in `token_texts`
    tokens: list[Row] = field(default_factory=list)
    token_texts: list[str] = field(default_factory=list)  # in NFD, without spaces
    words: list[Row] = field(default_factory=list)
    heads: list[int] = field(default_factory=list)  # one for each word; 0 is the root

    @classmethod
    def from_sentences(cls, sentences: Iterable[Sentence]) -> Segment:
        segment = cls()
        for sentence in sentences:
            segment.append_sentence(sentence)
        return segment

    def append_sentence(self, sentence: Sentence) -> str:
        """Append `sentence`, and return its text in NFD without spaces."""
        words = sentence.words
        tokens = words if len(words) == len(sentence.rows) else get_surface_tokens(sentence)
        # Normalising the whole sentence is much faster than normalising each token.
        forms = "\t".join([token.form for token in tokens])
        token_texts = _SPACES.sub("", normalize_nfd(forms)).split("\t")
        if "" in token_texts:
            raise sentence.create_error("FORM has only spaces", tokens[token_texts.index("")])
        text = "".join(token_texts)
        id_offset, word_count = len(self.words), len(words)
        self.sentence_ends.append(len(text) + (self.sentence_ends[-1] if self.sentences else 0))
        self.sentences.append(sentence)
        self.tokens += tokens
        self.token_texts += token_texts
        self.words += words
        self.heads += [
            NO_HEAD if head is None or head > word_count else head and head + id_offset
            for head in [word.head for word in words]
        ]
        return text

    def compute_token_ends(self) -> list[int]:
        return list(accumulate(map(len, self.token_texts)))

    def find_token(self, offset: int) -> tuple[Sentence, Row]:
        """Return the sentence and the token that contain the character at `offset`."""
        sentence = self.sentences[bisect_right(self.sentence_ends, offset)]
        return sentence, self.tokens[bisect_right(self.compute_token_ends(), offset)]


def align_segments(
    gold: Iterable[Sentence],
    system: Iterable[Sentence],
    *,
    trees: bool = True,
    lenient: bool = False,
) -> Iterator[tuple[Segment, Segment]]:
    """Yield the shortest pairs of gold and system segments that can be scored independently.

    Raise `InputError` if the texts differ or, with `trees`, if a sentence is not a tree. With
    `lenient`, the system's sentences are not validated.
    """
    gold_reader = _SegmentReader(gold, trees)
    system_reader = _SegmentReader(system, trees and not lenient)
    readers = gold_reader, system_reader
    offset = 0
    while any(r.next_sentence or r.unmatched_text for r in readers):
        for reader in readers:
            if not reader.unmatched_text:
                reader.read_sentence()
        length = min(len(gold_reader.unmatched_text), len(system_reader.unmatched_text))
        if (
            not length
            or gold_reader.unmatched_text[:length] != system_reader.unmatched_text[:length]
        ):
            raise _create_mismatch_error(gold_reader, system_reader, offset)
        offset += length
        for reader in readers:
            reader.unmatched_text = reader.unmatched_text[length:]
        if _is_segment_boundary(gold_reader, system_reader):
            yield gold_reader.pop_segment(), system_reader.pop_segment()
            offset = 0


class _SegmentReader:
    """A sentence stream with one sentence of lookahead, and its current segment."""

    def __init__(self, sentences: Iterable[Sentence], validates_trees: bool):
        self._sentences, self._validates_trees = iter(sentences), validates_trees
        self.next_sentence = next(self._sentences, None)
        self.path = self.next_sentence.path if self.next_sentence else None
        self.segment = Segment()
        self.unmatched_text = ""  # read here, but not yet from the other stream

    def read_sentence(self) -> None:
        if self.next_sentence:
            if self._validates_trees:
                validate_tree(self.next_sentence)
            self.unmatched_text = self.segment.append_sentence(self.next_sentence)
            self.next_sentence = next(self._sentences, None)

    def pop_segment(self) -> Segment:
        segment, self.segment = self.segment, Segment()
        return segment


def _is_segment_boundary(gold: _SegmentReader, system: _SegmentReader) -> bool:
    if gold.unmatched_text or system.unmatched_text:
        return False
    # In the official alignment, a multiword token's region includes preceding unaligned words,
    # even from the previous sentence. There are none if the last tokens are equal.
    return gold.segment.token_texts[-1] == system.segment.token_texts[-1] or all(
        reader.next_sentence.rows[0].is_word for reader in (gold, system) if reader.next_sentence
    )


def _create_mismatch_error(gold: _SegmentReader, system: _SegmentReader, offset: int) -> InputError:
    gold_text, system_text = gold.unmatched_text, system.unmatched_text
    offset += sum(takewhile(bool, map(str.__eq__, gold_text, system_text, strict=False)))
    if not gold_text or not system_text:
        longer, shorter, name = (gold, system, "system") if gold_text else (system, gold, "gold")
        sentence, token = longer.segment.find_token(offset)
        ended_input = shorter.path or f"the {name} input"
        message = f"the text continues with token {token.form!r}, but {ended_input} has ended"
        return sentence.create_error(message, token)
    gold_sentence, gold_token = gold.segment.find_token(offset)
    sentence, token = system.segment.find_token(offset)
    gold_line = gold_sentence.get_line_number(gold_token)
    expected = format_location(repr(gold_token.form), gold.path, gold_line)
    return sentence.create_error(
        f"the text differs: {token.form!r} does not match {expected}", token
    )


class WordSpan(NamedTuple):
    word_id: int
    start: int  # the character offsets of the word's token
    end: int
    is_in_multiword: bool
    form: str


def have_same_tokenization(gold: Segment, system: Segment) -> bool:
    """Return whether each word aligns with the word of the same ID, which is the fast path."""
    return (
        gold.token_texts == system.token_texts
        and [token.id for token in gold.tokens] == [token.id for token in system.tokens]
        and [word.form for word in gold.words] == [word.form for word in system.words]
    )


def compute_word_spans(segment: Segment) -> deque[WordSpan]:
    spans: deque[WordSpan] = deque()
    end = 0
    for token, text in zip(segment.tokens, segment.token_texts, strict=True):
        start, end = end, end + len(text)
        if word_ids := token.span:
            for word in segment.words[len(spans) : len(spans) + len(word_ids)]:
                spans.append(WordSpan(len(spans) + 1, start, end, True, normalize_nfd(word.form)))
        else:
            spans.append(WordSpan(len(spans) + 1, start, end, False, text))
    return spans


def align_words(gold: Segment, system: Segment) -> Iterator[tuple[int, int]]:
    """Yield the gold ID and the system ID of each pair of aligned words, in order."""
    gold_queue, system_queue = compute_word_spans(gold), compute_word_spans(system)
    while gold_queue and system_queue:
        gold_word, system_word = gold_queue[0], system_queue[0]
        if gold_word.is_in_multiword or system_word.is_in_multiword:
            yield from _align_by_lcs(*_pop_multiword_region(gold_queue, system_queue))
        elif (gold_word.start, gold_word.end) == (system_word.start, system_word.end):
            yield gold_queue.popleft().word_id, system_queue.popleft().word_id
        else:
            _select_earlier_queue(gold_queue, system_queue).popleft()


def _select_earlier_queue(gold: deque[WordSpan], system: deque[WordSpan]) -> deque[WordSpan]:
    """Return the queue whose next word starts first, or `gold` on a tie."""
    return gold if gold and (not system or gold[0].start <= system[0].start) else system


def _pop_multiword_region(
    gold: deque[WordSpan], system: deque[WordSpan]
) -> tuple[list[WordSpan], list[WordSpan]]:
    """Remove and return the words of both queues that overlapping multiword tokens cover."""
    first_word, other_queue = (gold[0], system) if gold[0].is_in_multiword else (system[0], gold)
    if not other_queue[0].is_in_multiword and other_queue[0].start < first_word.start:
        other_queue.popleft()
    gold_region: list[WordSpan] = []
    system_region: list[WordSpan] = []
    end = first_word.end
    while any(queue and _is_in_region(queue[0], end) for queue in (gold, system)):
        queue = _select_earlier_queue(gold, system)
        word = queue.popleft()
        (gold_region if queue is gold else system_region).append(word)
        if word.is_in_multiword:
            end = max(end, word.end)
    return gold_region, system_region


def _is_in_region(word: WordSpan, region_end: int) -> bool:
    return word.start < region_end if word.is_in_multiword else word.end <= region_end


def _align_by_lcs(
    gold: Sequence[WordSpan], system: Sequence[WordSpan]
) -> Iterator[tuple[int, int]]:
    gold_forms = [word.form.lower() for word in gold]
    system_forms = [word.form.lower() for word in system]
    # lengths[i][j] is the length of the longest common subsequence of gold[i:] and system[j:].
    lengths = [[0] * (len(system) + 1) for _ in range(len(gold) + 1)]
    for i in reversed(range(len(gold))):
        for j in reversed(range(len(system))):
            if gold_forms[i] == system_forms[j]:
                lengths[i][j] = lengths[i + 1][j + 1] + 1
            else:
                lengths[i][j] = max(lengths[i + 1][j], lengths[i][j + 1])
    i = j = 0
    while i < len(gold) and j < len(system):
        if gold_forms[i] == system_forms[j]:
            yield gold[i].word_id, system[j].word_id
            i, j = i + 1, j + 1
        elif lengths[i + 1][j] == lengths[i][j]:
            i += 1
        else:
            j += 1


@dataclass(eq=False, slots=True)
class Node:
    """A word, a multiword token or an empty node, with its position in the diff."""

    row: Row
    position: int = 0  # Aligned rows of two analyses have the same position.
    head: Node | None = field(default=None, repr=False)  # None unless HEAD is a word ID
    differences: set[Difference] = field(default_factory=set)


def diff_analyses(
    analyses: Sequence[Sequence[Sentence]], subtypes: bool = True
) -> list[list[Node]]:
    """Return the nodes of one or two `analyses`. With `subtypes`, `nmod:poss` is not `nmod`."""
    node_lists = [_build_nodes(sentences) for sentences in analyses]
    if len(node_lists) == 2:
        first, second = ([node for node in nodes if node.row.is_word] for nodes in node_lists)
        id_pairs = align_words(*map(Segment.from_sentences, analyses))
        pairs = [(first[a - 1], second[b - 1]) for a, b in id_pairs]
        _mark_differences(first + second, pairs, subtypes)
        _assign_positions(node_lists[0], node_lists[1], pairs)
    return node_lists


def diff_sentences(*sentences: Sentence, subtypes: bool = True) -> list[list[Node]]:
    return diff_analyses([[sentence] for sentence in sentences], subtypes)


def _build_nodes(sentences: Sequence[Sentence]) -> list[Node]:
    nodes: list[Node] = []
    for sentence in sentences:
        rows = [Node(row, position) for position, row in enumerate(sentence.rows, len(nodes))]
        words = [node for node in rows if node.row.is_word]
        for word in words:
            if word.row.head and word.row.head <= len(words):
                word.head = words[word.row.head - 1]
        nodes += rows
    return nodes


def _mark_differences(words: list[Node], pairs: list[tuple[Node, Node]], subtypes: bool) -> None:
    aligned = dict(pairs) | {b: a for a, b in pairs}
    normalize_relation = str if subtypes else strip_subtype
    for word in words:
        if not (other := aligned.get(word)):
            word.differences.add("word")
            continue
        if word.head and other.head:
            same_head = aligned.get(word.head) is other.head
        else:
            same_head = word.head is other.head and word.row.head == other.row.head
        if not same_head:
            word.differences.add("head")
        if normalize_relation(word.row.deprel) != normalize_relation(other.row.deprel):
            word.differences.add("relation")
        if word.row.upos != other.row.upos:
            word.differences.add("tag")


def _assign_positions(
    first: list[Node], second: list[Node], pairs: list[tuple[Node, Node]]
) -> None:
    """Order the nodes between `pairs`: those of `first`, those of `second`, then shared ones."""
    groups: list[tuple[Node, ...]] = []
    start_a = start_b = 0
    for a, b in [*((a.position, b.position) for a, b in pairs), (len(first), len(second))]:
        only_a, only_b = first[start_a:a], second[start_b:b]
        shared: list[tuple[Node, ...]] = [(first[a], second[b])] if a < len(first) else []
        while only_a and only_b and _are_equal_non_words(only_a[-1].row, only_b[-1].row):
            shared.append((only_a.pop(), only_b.pop()))
        groups += [(node,) for node in only_a + only_b] + shared[::-1]
        start_a, start_b = a + 1, b + 1
    for position, nodes in enumerate(groups):
        for node in nodes:
            node.position = position


def _are_equal_non_words(row: Row, other: Row) -> bool:
    same_type = not row.is_word and not other.is_word and bool(row.span) == bool(other.span)
    return same_type and normalize_nfd(row.form) == normalize_nfd(other.form)
