"""Data augmentation by rotating and cropping main clauses (Şahin and Steedman, 2018)."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import regex

from udgraft.errors import InputError
from udgraft.runs.recipe import MorphSettings
from udgraft.treebank.files import compute_sentence_id
from udgraft.treebank.labels import RELATIONS
from udgraft.treebank.sentence import (
    BLANK,
    ROOT_RELATION,
    Row,
    Sentence,
    assign_ids,
    get_surface_tokens,
    has_no_space_after,
    normalize_form,
    strip_subtype,
)
from udgraft.treebank.structure import find_reachable_nodes, validate_tree

MORPH_METHOD = "morph"
MAX_WORDS = 500
# Dependents that belong to the predicate at any distance, and those that do only if adjacent.
_PREDICATE_RELATIONS = frozenset({
    "amod", "aux", "case", "clf", "compound", "cop", "det", "expl", "fixed", "flat",
    "goeswith", "nummod",
})  # fmt: skip
_ADJACENT_PREDICATE_RELATIONS = frozenset({"acl", "advmod", "discourse", "nmod"})
_CROP_RELATIONS = frozenset({"nsubj", "obj", "iobj", "obl"})
_ROLES = {"nsubj": "S", "obj": "O"}

_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…]+")
_SEPARATOR = regex.compile(r"[,;:،，、]")
_ROOT_ID = "0"
# MISC keys that refer to offsets, adjacent tokens or spans of the original sentence.
_POSITIONAL_MISC_KEYS = (
    "Bridge", "CopyOf", "CorrectSpaceAfter", "Cxn", "CxnElt", "Entity", "NewPar", "SpaceAfter",
    "SpacesAfter", "SpacesBefore", "SplitAnte", "TeacherHead", "TokenRange",
)  # fmt: skip

# Each node's enhanced heads and relations, by original IDs.
_Graph = dict[str, list[tuple[str, str]]]


def generate_morphs(
    sentence: Sentence, settings: MorphSettings, skip_counts: Counter[str] | None = None
) -> list[Sentence]:
    """Return the distinct new sentences. Count failures by reason in `skip_counts`."""
    skip_counts = Counter() if skip_counts is None else skip_counts
    if not settings.is_enabled:
        return []
    try:
        clause = _parse_clause(sentence, settings)
    except UnsupportedSentenceError as reason:
        skip_counts[f"skipped: {reason}"] += 1
        return []
    surface = SurfaceText(sentence)
    morphs = []
    seen = {_get_lower_case_forms(sentence)}
    for outcome, is_enabled, sequences in (
        ("not rotated", settings.orders, clause.generate_rotations()),
        ("not cropped", settings.crop, clause.generate_crops()),
    ):
        try:
            named_sequences = list(sequences) if is_enabled else []
        except UnsupportedSentenceError as reason:
            skip_counts[f"{outcome}: {reason}"] += 1
            continue
        for name, words in named_sequences:
            try:
                morph = _build_morph(sentence, surface, words, clause.final_punctuation)
            except UnsupportedSentenceError as reason:
                skip_counts[f"{outcome}: {reason}"] += 1
                continue
            if _get_lower_case_forms(morph) not in seen:
                seen.add(_get_lower_case_forms(morph))
                morphs.append(_mark_morph(morph, sentence, name))
    return morphs


def _parse_clause(sentence: Sentence, settings: MorphSettings) -> Clause:
    if strip_subtype(settings.inversion_relation) not in RELATIONS - {ROOT_RELATION, "punct"}:
        raise InputError(
            f"morph.inversion_relation must be a UD relation other than root and punct, "
            f"not {settings.inversion_relation!r}"
        )
    validate_tree(sentence, partial=True)
    words = sentence.words
    if any(word.head is None for word in words):
        raise UnsupportedSentenceError("heads are missing")
    if len(words) > MAX_WORDS:
        raise UnsupportedSentenceError(f"over {MAX_WORDS} words")
    return Clause(sentence, settings)


def _get_lower_case_forms(sentence: Sentence) -> tuple[str, ...]:
    return tuple(form.lower() for form in sentence.forms)


def _mark_morph(morph: Sentence, original: Sentence, name: str) -> Sentence:
    source = compute_sentence_id(original)
    methods = filter(None, [original.get_comment("synthetic"), MORPH_METHOD])
    morph.comments = [
        f"# sent_id = {source}-{name}",
        *morph.comments,
        f"# synthetic = {', '.join(methods)}",
        f"# morph_of = {source}",
    ]
    morph.path, morph.line = original.path, original.line
    return morph


class UnsupportedSentenceError(Exception):
    """Raised with the reason why a sentence or one of its morphs is skipped."""


@dataclass(slots=True, eq=False)
class Phrase:
    """The root word, or the subtree of one of its dependents."""

    head: Row
    words: list[Row]
    role: str = ""  # S, V, O, or none.

    @property
    def relation(self) -> str:
        return strip_subtype(self.head.deprel)


class Clause:
    """A main clause as phrases. Generated sequences share their rows with the sentence."""

    def __init__(self, sentence: Sentence, settings: MorphSettings):
        self._settings = settings
        words = sentence.words
        self._root = next(word for word in words if word.head == 0)
        heads = {word.head for word in words}
        leaves = {word.id for word in words if int(word.id) not in heads}
        end = len(words)
        while words[end - 1].id in leaves and self._is_final_punctuation(words[end - 1]):
            end -= 1
        self.final_punctuation = words[end:]
        self._marker = self._find_marker(words, leaves)
        self._phrases = _group_phrases(
            [word for word in words[:end] if word is not self._marker], words
        )
        self._assign_roles()

    def generate_rotations(self) -> Iterator[tuple[str, list[Row]]]:
        """Yield each new order of subject, verb and object with its words. Other phrases stay."""
        roles = [phrase.role for phrase in self._phrases]
        if roles.count("S") != 1:
            raise UnsupportedSentenceError("no single subject")
        if roles.count("O") > 1 or not ("O" in roles or self._settings.without_object):
            raise UnsupportedSentenceError("no single object")
        slots = [phrase for phrase in self._phrases if self._is_role_slot(phrase)]
        seen = {"".join(phrase.role for phrase in slots)}
        for allowed in self._settings.orders:
            order = "".join(role for role in allowed if role in roles)
            if order in seen:
                continue
            seen.add(order)
            role_by_slot = dict(zip(slots, order, strict=True))
            words: list[Row] = []
            for phrase in self._phrases:
                if role := role_by_slot.get(phrase):
                    words += self._get_role_words(role)
                    if role == "S" and order.index("S") < order.index("V"):
                        words += self._get_inversion_marker()
                elif not phrase.role:
                    words += phrase.words
            yield order, words + self.final_punctuation

    def generate_crops(self) -> Iterator[tuple[str, list[Row]]]:
        """Yield a name and the words of the predicate with each single argument or oblique."""
        foci = [phrase for phrase in self._phrases if phrase.relation in _CROP_RELATIONS]
        if not foci:
            raise UnsupportedSentenceError("no argument or oblique")
        # Closing brackets and quotation marks would be unmatched.
        final_punctuation = [w for w in self.final_punctuation if _SENTENCE_END.fullmatch(w.form)]
        for crop_number, focus in enumerate(foci, 1):
            marker = [self._marker] if self._marker and focus.role == "S" else []
            words = sorted(
                self._get_role_words("V") + focus.words + marker, key=lambda row: int(row.id)
            )
            yield f"crop{crop_number}", words + final_punctuation

    def _is_final_punctuation(self, word: Row) -> bool:
        if strip_subtype(word.deprel) != "punct" or word is self._root:
            return False
        return word.head == int(self._root.id) or bool(_SENTENCE_END.fullmatch(word.form))

    def _find_marker(self, words: list[Row], leaves: set[str]) -> Row | None:
        """Return the inversion marker between the subject and the root, or None."""
        spellings = {normalize_form(marker) for marker in self._settings.inversion_markers}
        root = int(self._root.id)
        for subject in words[:root]:
            if subject.head == root and strip_subtype(subject.deprel) == "nsubj":
                for word in words[int(subject.id) : root]:
                    is_attached = word.head in (root, int(subject.id)) and word.id in leaves
                    if is_attached and normalize_form(word.form) in spellings:
                        return word
                break
        return None

    def _assign_roles(self) -> None:
        for phrase in self._phrases:
            is_predicate = phrase.head is self._root or phrase.relation in _PREDICATE_RELATIONS
            phrase.role = "V" if is_predicate else _ROLES.get(phrase.relation, "")
        root_index = next(
            index for index, phrase in enumerate(self._phrases) if phrase.head is self._root
        )
        for side in (self._phrases[root_index + 1 :], reversed(self._phrases[:root_index])):
            for phrase in side:
                if phrase.role != "V" and phrase.relation not in _ADJACENT_PREDICATE_RELATIONS:
                    break
                phrase.role = "V"

    def _is_role_slot(self, phrase: Phrase) -> bool:
        return phrase.role in ("S", "O") or phrase.head is self._root

    def _get_role_words(self, role: str) -> list[Row]:
        return [word for phrase in self._phrases if phrase.role == role for word in phrase.words]

    def _get_inversion_marker(self) -> list[Row]:
        if self._marker or not self._settings.inversion_markers:
            return [self._marker] if self._marker else []
        form, relation = self._settings.inversion_markers[0], self._settings.inversion_relation
        return [Row("new", form, form, "PART", head=int(self._root.id), deprel=relation)]


def _group_phrases(body: list[Row], words: list[Row]) -> list[Phrase]:
    """Group the words of `body` into the root and the contiguous subtrees of its dependents."""
    phrase_head_by_id: dict[str, Row] = {}
    for word in body:
        path = []
        while word.id not in phrase_head_by_id and word.head and words[word.head - 1].head:
            path.append(word)
            word = words[word.head - 1]
        phrase_head = phrase_head_by_id.setdefault(word.id, word)
        phrase_head_by_id.update((descendant.id, phrase_head) for descendant in path)
    groups = groupby(body, key=lambda word: phrase_head_by_id[word.id].id)
    phrases = [Phrase(phrase_head_by_id[phrase_head], list(group)) for phrase_head, group in groups]
    if len({phrase.head.id for phrase in phrases}) < len(phrases):
        raise UnsupportedSentenceError("a phrase is discontinuous")
    return phrases


class SurfaceText:
    """The tokens, spacing and capitalization of the original sentence."""

    def __init__(self, sentence: Sentence):
        tokens = get_surface_tokens(sentence)
        self._token_by_word_id = {
            str(word_id): token for token in tokens for word_id in token.span or [token.id]
        }
        self._next_token_ids = {left.id: right.id for left, right in pairwise(tokens)}
        self._no_space_after = {left.id for left in tokens[:-1] if has_no_space_after(left)}
        self._no_space_before = {self._next_token_ids[left] for left in self._no_space_after}
        no_space_flags = [
            left.id in self._no_space_after
            for left, right in pairwise(tokens)
            if _is_lexical(left) and _is_lexical(right)
        ]
        self._has_spaces = not no_space_flags or sum(no_space_flags) <= 0.75 * len(no_space_flags)
        self._first_token = next(filter(_is_lexical, tokens), tokens[0])
        self._head_ids = {str(word.head) for word in sentence.words}

    def remove_stranded_commas(self, words: list[Row]) -> list[Row]:
        """Return `words` without commas that lost their left word or now precede punctuation."""
        retained: list[Row] = []
        for word, following in zip(words, [*words[1:], None], strict=True):
            is_leaf_punctuation = (
                strip_subtype(word.deprel) == "punct" and word.id not in self._head_ids
            )
            has_moved = self._next_token_ids.get(word.id) != (following.id if following else None)
            if (
                is_leaf_punctuation
                and _SEPARATOR.fullmatch(word.form)
                and self._token_by_word_id[word.id] is word
            ):
                is_closing = not following or any(
                    pattern.fullmatch(following.form) for pattern in (_SEPARATOR, _SENTENCE_END)
                )
                previous_id = retained[-1].id if retained else "0"
                if (has_moved and is_closing) or previous_id != str(int(word.id) - 1):
                    continue
            retained.append(word)
        return retained

    def get_tokens(self, words: list[Row]) -> list[Row]:
        """Return the surface tokens of `words`; raise if a multiword token would be split."""
        tokens = []
        index = 0
        while index < len(words):
            token = self._token_by_word_id.get(words[index].id, words[index])
            expected_ids = [str(word_id) for word_id in token.span or [token.id]]
            if [word.id for word in words[index : index + len(expected_ids)]] != expected_ids:
                raise UnsupportedSentenceError("a multiword token would be split")
            tokens.append(token)
            index += len(expected_ids)
        return tokens

    def has_no_space(self, left: Row, right: Row) -> bool:
        """Return whether `right` follows `left` without a space."""
        if self._next_token_ids.get(left.id) == right.id:
            return left.id in self._no_space_after
        is_opening = left.id in self._no_space_after and left.id not in self._no_space_before
        is_closing = right.id in self._no_space_before and not _is_lexical(right)
        return not self._has_spaces or is_closing or (is_opening and not left.form[-1].isalnum())

    def move_capitalization(self, tokens: list[Row], copies: dict[str, Row]) -> None:
        """Move the initial capital to the new first word in `copies`, keyed by original ID."""
        first = next(filter(_is_lexical, tokens), tokens[0])
        if first is self._first_token or not self._first_token.form[0].isupper():
            return
        for row in _get_initial_rows(first, copies):
            row.form = unicodedata.normalize("NFC", row.form[0].title() + row.form[1:])
        if self._first_token.id in copies:
            rows = _get_initial_rows(self._first_token, copies)
            if not _is_always_capitalized(rows[-1]):
                for row in rows:
                    row.form = _lower_initial(row.form, rows[-1].lemma)


def _is_lexical(token: Row) -> bool:
    return any(map(str.isalnum, token.form))


def _get_initial_rows(token: Row, copies: dict[str, Row]) -> list[Row]:
    """Return the copies of `token` and, for a multiword token, of its first word."""
    return [copies[token.id], *([copies[str(token.span[0])]] if token.span else [])]


def _is_always_capitalized(word: Row) -> bool:
    """Return whether `word` is a name or abbreviation, or has a capitalized lemma."""
    return word.upos == "PROPN" or word.lemma[0].isupper() or any(map(str.isupper, word.form[1:]))


def _lower_initial(form: str, lemma: str) -> str:
    # Turkic languages pair I with ı, and İ with i.
    initial = "ı" if form[0] == "I" and lemma[0] == "ı" else form[0].lower()[0]
    return unicodedata.normalize("NFC", initial + form[1:])


def _build_morph(
    original: Sentence, surface: SurfaceText, words: list[Row], final_punctuation: list[Row]
) -> Sentence:
    """Return a valid sentence of `words`, renumbered, with only a `# text` comment."""
    words = surface.remove_stranded_commas(words)
    tokens = surface.get_tokens(words)
    copies = {row.id: replace(row) for row in [*tokens, *words]}
    root = next(int(word.id) for word in words if word.head == 0)
    for punctuation in final_punctuation:
        if punctuation.id in copies and punctuation.head != root:
            copies[punctuation.id].head, copies[punctuation.id].deps = root, BLANK

    empty_nodes = [row for row in original.rows if "." in row.id]
    is_enhanced = any(row.deps != BLANK for row in original.rows)
    graph = _prune_graph([copies[word.id] for word in words], empty_nodes) if is_enhanced else {}
    following: defaultdict[str, list[Row]] = defaultdict(list)
    for node in empty_nodes:
        if node.id in graph:
            copies[node.id] = replace(node)
            following[node.id.partition(".")[0]].append(node)

    token_by_first_word = {str(token.span[0]): token for token in tokens if token.span}
    order = [*following[_ROOT_ID]]
    for word in words:
        order += [*filter(None, [token_by_first_word.get(word.id)]), word, *following[word.id]]
    surface.move_capitalization(tokens, copies)
    _renumber_rows(order, copies, graph)

    for row in copies.values():
        entries = [
            entry
            for entry in row.misc.split("|")
            if entry.partition("=")[0] not in _POSITIONAL_MISC_KEYS
        ]
        row.misc = "|".join(entries) or BLANK
    text = [copies[tokens[0].id].form]
    for left, right in pairwise(tokens):
        if has_no_space := surface.has_no_space(left, right):
            copies[left.id].set_misc("SpaceAfter", "No")
        text += ["" if has_no_space else " ", copies[right.id].form]
    rows = [copies[row.id] for row in order]
    return Sentence(rows, [f"# text = {''.join(text)}"])


def _prune_graph(words: list[Row], empty_nodes: list[Row]) -> _Graph:
    """Return the enhanced graph reachable from the root. Disconnected words get basic arcs."""
    anchor_ids = {_ROOT_ID, *(word.id for word in words)}
    nodes = [*words, *(node for node in empty_nodes if node.id.partition(".")[0] in anchor_ids)]
    graph = {
        node.id: [arc.partition(":")[::2] for arc in node.deps.split("|") if arc != BLANK]
        for node in nodes
    }
    reachable = _find_reachable_ids(graph)
    for word in words:
        if word.id not in reachable:
            graph[word.id].append((str(word.head), word.deprel))
    reachable = _find_reachable_ids(graph)
    return {
        node: [arc for arc in arcs if arc[0] in reachable]
        for node, arcs in graph.items()
        if node in reachable
    }


def _find_reachable_ids(graph: _Graph) -> set[str]:
    return find_reachable_nodes(
        _ROOT_ID, ((head, node) for node in graph for head, _ in graph[node])
    )


def _renumber_rows(order: list[Row], copies: dict[str, Row], graph: _Graph) -> None:
    new_ids = {_ROOT_ID: _ROOT_ID} | assign_ids(order)
    index_by_id = {old_id: index for index, old_id in enumerate(new_ids)}
    for old_id, row in copies.items():
        row.id = new_ids[old_id]
        if row.head is not None:
            row.head = int(new_ids[str(row.head)])
        if old_id in graph:
            arcs = sorted(set(graph[old_id]), key=lambda arc: (index_by_id[arc[0]], arc[1]))
            row.deps = "|".join(f"{new_ids[head]}:{relation}" for head, relation in arcs)
