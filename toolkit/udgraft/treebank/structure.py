"""Tree validity, projectivity, ancestry and reachability. `heads[0]` is the head of word 1."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from udgraft.errors import InputError
from udgraft.treebank.sentence import Row, Sentence


def validate_tree(sentence: Sentence, *, partial: bool = False) -> None:
    """Raise `InputError` unless the heads form one tree. With `partial`, some may be missing."""
    words = sentence.words
    for word in words:
        if word.head is None:
            if not partial:
                raise sentence.create_error("HEAD is missing", word)
        elif word.head > len(words):
            message = f"HEAD is {word.head}, but there are {len(words)} words"
            raise sentence.create_error(message, word)
    roots = [word for word in words if word.head == 0]
    if len(roots) > 1:
        message = f"several roots: {_format_words(roots, sentence)} have HEAD 0"
        raise sentence.create_error(message, roots[1])
    if cycle := [words[word_id - 1] for word_id in find_cycle([word.head for word in words])]:
        problem = "is its own head" if len(cycle) == 1 else "head each other in a cycle"
        prefix = "" if roots else "no root, and "
        raise sentence.create_error(f"{prefix}{_format_words(cycle, sentence)} {problem}", cycle[0])


def is_tree(sentence: Sentence) -> bool:
    try:
        validate_tree(sentence)
    except InputError:
        return False
    return True


def has_crossing_arcs(heads: Sequence[int]) -> bool:
    """Return whether any two arcs cross, including the arc from the root."""
    arcs = sorted((min(word, head), -max(word, head)) for word, head in enumerate(heads, 1))
    open_ends: list[int] = []
    for start, negated_end in arcs:
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if open_ends and open_ends[-1] < -negated_end:
            return True
        open_ends.append(-negated_end)
    return False


def count_non_projective_arcs(heads: Sequence[int]) -> int:
    """Return the number of arcs that span a word which is not a descendant of their head."""
    ancestry, word_count = Ancestry(heads), len(heads)

    def find_nearest_non_descendants(word_ids: range, default: int) -> dict[int, int]:
        """Map each word to the nearest earlier one in `word_ids` that is not its descendant."""
        nearest, stack = {}, list[int]()
        for word in word_ids:
            while stack and ancestry.is_ancestor(word, stack[-1]):
                stack.pop()
            nearest[word] = stack[-1] if stack else default
            stack.append(word)
        return nearest

    left = find_nearest_non_descendants(range(1, word_count + 1), 0)
    right = find_nearest_non_descendants(range(word_count, 0, -1), word_count + 1)
    return sum(not left[head] < word < right[head] for word, head in enumerate(heads, 1) if head)


class Ancestry:
    """Answers ancestor queries on a tree or forest in constant time."""

    def __init__(self, heads: Sequence[int]):
        dependents: list[list[int]] = [[] for _ in range(len(heads) + 1)]
        for word, head in enumerate(heads, 1):
            dependents[head].append(word)
        preorder, stack = [], [0]
        while stack:
            preorder.append(stack.pop())
            stack += dependents[preorder[-1]]
        # In preorder, the descendants of a word follow it contiguously.
        self._preorder_indices = {word: index for index, word in enumerate(preorder)}
        self._subtree_sizes = [1] * len(preorder)
        for word in reversed(preorder[1:]):
            self._subtree_sizes[heads[word - 1]] += self._subtree_sizes[word]

    def is_ancestor(self, ancestor: int, word: int) -> bool:
        """Return whether `word` is `ancestor` or one of its descendants."""
        offset = self._preorder_indices[word] - self._preorder_indices[ancestor]
        return 0 <= offset < self._subtree_sizes[ancestor]


def find_cycle(heads: Sequence[int | None]) -> list[int]:
    """Return the sorted IDs of the words in one cycle, or an empty list."""
    first_reached_from = [0] * (len(heads) + 1)
    for start in range(1, len(heads) + 1):
        word: int | None = start
        while word and not first_reached_from[word]:
            first_reached_from[word] = start
            word = heads[word - 1]
        if word and first_reached_from[word] == start:
            cycle = [word]
            while (head := heads[cycle[-1] - 1]) and head != word:
                cycle.append(head)
            return sorted(cycle)
    return []


def find_reachable_nodes(root: str, arcs: Iterable[tuple[str, str]]) -> set[str]:
    """Return `root` and the nodes reachable from it along the (head, dependent) `arcs`."""
    dependents = defaultdict(set)
    for head, dependent in arcs:
        dependents[head].add(dependent)
    reachable, frontier = {root}, [root]
    while frontier:
        unvisited = dependents[frontier.pop()] - reachable
        reachable |= unvisited
        frontier += unvisited
    return reachable


def _format_words(words: list[Row], sentence: Sentence) -> str:
    plural = "s" if len(words) > 1 else ""
    word_ids = f"word{plural} {' and '.join(word.id for word in words)}"
    if sentence.line is None:
        return word_ids
    line_numbers = ", ".join(str(sentence.get_line_number(word)) for word in words)
    return f"{word_ids} (line{plural} {line_numbers})"
