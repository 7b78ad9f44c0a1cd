"""Inference of the features and lemma rules that a language's unlabelled text supports."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from udgraft.evaluation.scores import UNIVERSAL_FEATURES
from udgraft.parser.inventory import (
    LabelInventory,
    ListsByKey,
    get_word_key,
    group_values,
    lowercase_lemma,
    split_features,
)
from udgraft.treebank.labels import find_non_ud_relations
from udgraft.treebank.sentence import Row, Sentence, has_letters

# The probability that another occurrence of a word repeats its tag and feature, and the
# pseudo-count of occurrences that do not.
MIN_CONSISTENCY, CONSISTENCY_PRIOR = 0.5, 2
# A rule must turn this many words, and this fraction of those that it fits, into other words.
MIN_RULE_WORDS, MIN_RULE_FRACTION = 10, 0.2
MIN_STEM_LENGTH, MAX_AFFIX_LENGTH = 3, 6
MAX_VOCABULARY_SIZE = 50_000


def infer_inventory(
    parsed: Iterable[Sentence], forms: Iterable[str], lemma_scripts: Collection[str]
) -> LabelInventory:
    """Return the inventory that a teacher's `parsed` sentences and the raw `forms` support.

    `lemma_scripts` are the teacher's. Whether a treebank uses a relation subtype is a convention
    that no text shows, so none is supported.
    """
    words = [word for sentence in parsed for word in sentence.words]
    counts = Counter(map(lowercase_lemma, filter(has_letters, forms)))
    vocabulary = [form for form, _ in counts.most_common(MAX_VOCABULARY_SIZE)]
    edits = [fields[1:] for script in lemma_scripts if len(fields := script.split("\t")) > 2]
    suffix_edits = {(int(length), text) for *prefix, length, text in edits if prefix == ["0", ""]}
    prefix_edits = {(int(n), text[::-1]) for n, text, *suffix in edits if suffix == ["0", ""]}
    reversed_rules = find_productive_rules([form[::-1] for form in vocabulary], prefix_edits)
    return LabelInventory(
        features=find_contrastive_features(words),
        subtypes=None if find_non_ud_relations(word.deprel for word in words) else [],
        lemma_scripts=[],
        suffix_rules=group_values(find_productive_rules(vocabulary, suffix_edits)),
        prefix_rules=group_values((old[::-1], new[::-1]) for old, new in reversed_rules),
    )


def find_contrastive_features(words: Iterable[Row]) -> ListsByKey:
    """Return, by UPOS, the values of each universal feature that has several consistent ones.

    A category that the language does not mark gets either random values or one default value.
    """
    by_type: dict[str, list[Row]] = defaultdict(list)
    for word in words:
        by_type[get_word_key(word.form)].append(word)
    repeats: dict[tuple[str, str], float] = defaultdict(float)
    totals: Counter[tuple[str, str]] = Counter()
    for group in (group for group in by_type.values() if len(group) > 1):
        counts = Counter((w.upos, feature) for w in group for feature in split_features(w.feats))
        totals.update(counts)
        for key, count in counts.items():
            repeats[key] += count * (count - 1) / (len(group) - 1)
    values: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for key, total in totals.items():
        name = key[1].partition("=")[0]
        is_consistent = repeats[key] >= MIN_CONSISTENCY * (total + CONSISTENCY_PRIOR)
        if is_consistent and name.partition("[")[0] in UNIVERSAL_FEATURES:
            values[key[0], name].append(key)
    return group_values(key for keys in values.values() if len(keys) > 1 for key in keys)


def find_productive_rules(
    vocabulary: Sequence[str], edits: Collection[tuple[int, str]]
) -> list[tuple[str, str]]:
    """Return each (old, new) suffix replacement that often leads from one word to another.

    `vocabulary` has distinct words. `edits` has the candidates, as (length of old, new).
    """
    suffixes_by_stem: dict[str, list[str]] = defaultdict(list)
    suffix_counts: Counter[str] = Counter()
    for word in vocabulary:
        for end in range(max(MIN_STEM_LENGTH, len(word) - MAX_AFFIX_LENGTH), len(word) + 1):
            suffixes_by_stem[word[:end]].append(word[end:])
            suffix_counts[word[end:]] += 1
    new_suffixes = {new for _, new in edits}
    pair_counts = Counter(
        (old, new)
        for suffixes in suffixes_by_stem.values()
        for new in new_suffixes.intersection(suffixes)
        for old in suffixes
        if old[:1] != new[:1] and (len(old), new) in edits
    )
    return [
        (old, new)
        for (old, new), count in pair_counts.items()
        if count >= max(MIN_RULE_WORDS, MIN_RULE_FRACTION * suffix_counts[old])
    ]
