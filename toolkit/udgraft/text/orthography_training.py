"""Estimation of an orthography profile from raw text, and its correction by gold tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import regex

from udgraft.text.boundaries import has_sentence_terminator
from udgraft.text.orthography import POSITIONS, Orthography, Position, fold_apostrophes, fold_word
from udgraft.text.tokenization import (
    MAX_ORDINAL_DIGITS,
    find_edge_apostrophes,
    get_first_word,
    is_lowercase_word,
    is_terminal_punctuation,
    normalize_line,
)
from udgraft.text.trained.corrections import extract_segmentation
from udgraft.treebank.sentence import Sentence

MAX_TRAINING_CHARACTERS = 1_000_000
MAX_WORDS, MAX_CLITICS, MAX_STARTERS = 500, 40, 200

# A sign is a letter in a position if this many distinct words and this fraction of all have it.
MIN_LETTER_TYPES = 3
MIN_LETTER_FREQUENCY = 0.004
# Punctuation between words, as in `and/or`, has a word on each side. A letter rarely does.
MAX_SEPARABLE_FRACTION = 0.35
# A language has clitics if this fraction of its words has one, and they account for most uses of
# their sign inside a word. Prefixes such as `non-` are rarer.
MIN_CLITIC_FREQUENCY = 0.025
MIN_ELISION_FREQUENCY = 0.005
MIN_CLITIC_HOSTS = 3
MIN_FREE_HOST_FRACTION = 0.3
# With this many free hosts, and hardly any others, an elided form is a clitic in any language.
CERTAIN_HOST_COUNT, CERTAIN_HOST_FRACTION = 8, 0.75
MAX_ABBREVIATION_CHARACTERS = 7
MAX_CHANCE_PROBABILITY = 0.002
# Gold sentences remove a letter or an ordinal rule only after this many counterexamples.
MIN_COUNTEREXAMPLES = 5

# Dashes, brackets, double quotes, commas and full stops are never learnt as letters.
_SIGN = r"[\p{P}\p{S}--[\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Sc}\p{So}'.,;…_\u0f0b\u1361]]"
_LETTER = r"[\p{L}\p{M}]"
_SIGN_RUN = regex.compile(rf"(?V1)({_LETTER}*+)'?+({_SIGN}++)'?(?=({_LETTER}*))|{_LETTER}++")
# A hyphen after a cased letter divides a word between lines.
_FINAL_SIGN = regex.compile(rf"""(?V1)(?:[{_SIGN}\u1361--"]|(?<!\p{{Cased}})\p{{Pd}})$""")
_ADDRESS = regex.compile(r"://|www\.|\w\.[a-z]{2,3}\b|&\w+;|[<>]")
_CORE = regex.compile(r"(?V1)^[\p{P}\p{S}]*+(.*?)(?<![\p{P}\p{S}])[\p{P}\p{S}]*+$")
_PROCLITIC = regex.compile(rf"({_LETTER}{{1,6}}['\-])(\p{{L}}.*)")
_ENCLITIC = regex.compile(rf"(.*{_LETTER})('{_LETTER}{{1,3}})")
_DOTTED_WORD = regex.compile(r"[\p{Ps}\p{Pi}\"']*([\p{L}\p{M}]+(?:\.\p{L})*|\d+)\.([,;:)]?)")
_MAX_CHUNK_CHARACTERS = 60


def train_orthography(lines: Iterable[str], gold: Iterable[Sentence] = ()) -> Orthography:
    """Return the profile that the raw `lines` imply, corrected by the tokens of `gold`.

    A line may hold any number of sentences. Only the first `MAX_TRAINING_CHARACTERS` are read.
    """
    texts = [*map(fold_apostrophes, _read_sample(lines))]
    chunk_counts = Counter(chunk for text in texts for chunk in text.split())
    word_counts: Counter[str] = Counter()  # As typed, without outer punctuation.
    for chunk, count in chunk_counts.items():
        if core := chunk if chunk.isalpha() else _strip_punctuation(chunk):
            word_counts[core] += count
    folded_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        folded_counts[fold_word(word)] += count
    letters = _find_sign_letters(texts, chunk_counts, folded_counts)
    words, positions = _find_apostrophe_words(texts, folded_counts)
    for position in positions:
        letters[position].add("'")
    statistics = _FullStopStatistics(texts)
    abbreviations = statistics.find_abbreviations(folded_counts)
    orthography = Orthography(
        initial="".join(sorted(letters["initial"])),
        medial="".join(sorted(letters["medial"])),
        final="".join(sorted(letters["final"])),
        words=words,
        proclitics=_find_clitics(word_counts, folded_counts, is_proclitic=True),
        enclitics=_find_clitics(word_counts, folded_counts, is_proclitic=False),
        abbreviations=tuple(abbreviations),
        prefix_abbreviations=tuple(filter(abbreviations.get, abbreviations)),
        has_ordinals=statistics.has_ordinals(),
        terminators=_find_terminators(texts, letters["medial"]),
        sentence_starters=statistics.find_starters(),
        word_count=word_counts.total(),
    )
    return update_orthography(orthography, gold)


def update_orthography(orthography: Orthography, gold: Iterable[Sentence]) -> Orthography:
    """Return `orthography` with the conventions that the tokens of `gold` show."""
    evidence = _GoldEvidence()
    for sentence in gold:
        if not sentence.lacks_text and (segmentation := extract_segmentation(sentence)):
            evidence.add_sentence(fold_apostrophes(segmentation.text), segmentation.tokens)
    return evidence.apply(orthography) if evidence.sentence_count else orthography


def _read_sample(lines: Iterable[str]) -> Iterator[str]:
    remaining_count = MAX_TRAINING_CHARACTERS
    for line in lines:
        if text := normalize_line(line[:remaining_count]):
            yield text
        if (remaining_count := remaining_count - len(line)) <= 0:
            return


def _strip_punctuation(chunk: str) -> str:
    match = _CORE.match(chunk) if len(chunk) <= _MAX_CHUNK_CHARACTERS else None
    return match[1] if match else ""


def _is_frequent(counts: Counter[str], word_count: int) -> bool:
    return len(counts) >= MIN_LETTER_TYPES and counts.total() >= MIN_LETTER_FREQUENCY * word_count


def _find_sign_letters(
    texts: Sequence[str], chunk_counts: Counter[str], word_counts: Counter[str]
) -> dict[Position, set[str]]:
    """Return the signs other than the apostrophe that are letters, by position."""
    chunks: dict[tuple[str, Position], Counter[str]] = defaultdict(Counter)
    separable_counts: Counter[str] = Counter()
    for chunk, count in chunk_counts.items():
        if chunk.isalpha() or len(chunk) > _MAX_CHUNK_CHARACTERS or _ADDRESS.search(chunk):
            continue
        for before, signs, after in _SIGN_RUN.findall(chunk):
            for sign in {*signs} if before or after else ():
                position: Position = "initial" if not before else "medial" if after else "final"
                chunks[sign, position][chunk] += count
                if position == "medial" and (
                    (after[0].isupper() and before[-1].islower())
                    or all(len(w) > 1 and fold_word(w) in word_counts for w in (before, after))
                ):
                    separable_counts[sign] += count
    total = word_counts.total()
    letters: dict[Position, set[str]] = {position: set() for position in POSITIONS}
    for sign in sorted({sign for sign, _ in chunks}):
        initial, medial, final = (chunks[sign, position] for position in POSITIONS)
        is_terminal = is_terminal_punctuation(sign)
        if is_terminal and not sign.isascii():  # Text without spaces has these between letters.
            continue
        if sign == '"' and 4 * initial.total() > medial.total():  # It opens quotations.
            continue
        is_medial = _is_frequent(medial, total)
        is_medial &= separable_counts[sign] <= MAX_SEPARABLE_FRACTION * medial.total()
        # A click mostly starts a word. So do `@`, `#` and `*`, but those never occur inside one.
        is_initial = _is_frequent(initial, total)
        is_initial &= is_medial or len(medial) - separable_counts[sign] >= MIN_LETTER_TYPES
        if not (is_medial or is_initial):
            continue
        letters["medial"].add(sign)
        if not is_terminal or 20 * initial.total() > medial.total():
            letters["initial"].add(sign)
        if not is_terminal or _ends_words(sign, texts, final.total()):
            letters["final"].add(sign)
    return letters


def _ends_words(sign: str, texts: Sequence[str], final_count: int) -> bool:
    """Return whether the sentence mostly continues after a word that ends in `sign`."""
    pattern = regex.compile(rf"(?<={_LETTER}){regex.escape(sign)}(?= \p{{Ll}}|[,.;])")
    return sum(len(pattern.findall(text)) for text in texts) >= max(2, final_count / 2)


def _find_apostrophe_words(
    texts: Sequence[str], word_counts: Counter[str]
) -> tuple[tuple[str, ...], list[Position]]:
    """Return the words with an edge apostrophe, and the edges at which any word may have one."""
    unpaired: dict[Position, Counter[str]] = {"initial": Counter(), "final": Counter()}
    counts: Counter[str] = Counter()
    for text in texts:
        for edge in find_edge_apostrophes(text):
            counts[word := fold_word(edge.word)] += 1
            # A quotation of several sentences opens without closing, usually before a capital.
            if not (edge.is_paired or edge.word[1].isupper()):
                unpaired[edge.position][word] += 1
    positions = []
    words: Counter[str] = Counter()
    for position, unpaired_counts in unpaired.items():
        # Without its apostrophe, a quoted word is common. A word of the language is rarer.
        lexical = Counter(
            {w: n for w, n in unpaired_counts.items() if 2 * counts[w] >= word_counts[w.strip("'")]}
        )
        is_letter = _is_frequent(lexical, word_counts.total())
        positions += [position] * is_letter
        for word, count in lexical.items():
            if count >= max(1 if is_letter else 3, counts[word] / 3):
                words[word] = count
    return tuple(word for word, _ in words.most_common(MAX_WORDS)), positions


def _find_clitics(
    word_counts: Counter[str], folded_counts: Counter[str], is_proclitic: bool
) -> tuple[str, ...]:
    """Return the frequent affixes with an apostrophe or a hyphen whose hosts are free words."""
    hosts_by_clitic: dict[str, Counter[str]] = defaultdict(Counter)
    for word, count in word_counts.items():
        if is_proclitic and (match := _PROCLITIC.fullmatch(word)):
            hosts_by_clitic[fold_word(match[1])][fold_word(match[2])] += count
        # After a name, an apostrophe introduces a case ending, as in Turkish.
        elif not is_proclitic and word.islower() and (match := _ENCLITIC.fullmatch(word)):
            hosts_by_clitic[match[2]][match[1]] += count
    counts: Counter[str] = Counter()
    clitics = []
    for clitic, hosts in hosts_by_clitic.items():
        # A host is free if it also occurs alone, and not just rarely.
        free_hosts = [host for host in hosts if 10 * folded_counts[host] >= hosts[host]]
        weights = {host: count**0.5 for host, count in hosts.items()}
        free_fraction = sum(map(weights.__getitem__, free_hosts)) / sum(weights.values())
        # The first part of a compound is mostly a word of its own.
        if "'" not in clitic and folded_counts[clitic[:-1]] > hosts.total():
            continue
        if len(free_hosts) >= MIN_CLITIC_HOSTS and free_fraction >= MIN_FREE_HOST_FRACTION:
            counts[clitic] = hosts.total()
        is_certain = (
            len(free_hosts) >= CERTAIN_HOST_COUNT and free_fraction >= CERTAIN_HOST_FRACTION
        )
        clitics += [clitic] * (is_certain and clitic[-1] == "'")
    for sign in "'-":
        group = Counter({clitic: count for clitic, count in counts.items() if sign in clitic})
        is_elision = is_proclitic and sign == "'"
        frequency = MIN_ELISION_FREQUENCY if is_elision else MIN_CLITIC_FREQUENCY
        use_count = sum(count for word, count in folded_counts.items() if sign in word)
        if group.total() >= max(frequency * folded_counts.total(), use_count / 2):
            clitics += group
    return tuple(sorted({*clitics}, key=lambda clitic: (-counts[clitic], clitic))[:MAX_CLITICS])


def _find_terminators(texts: Sequence[str], letters: set[str]) -> str:
    """Return the sign that ends more lines than the known terminators do, or ""."""
    signs = Counter(
        text[-1]
        for text in texts
        if _FINAL_SIGN.search(text[-2:]) and not has_sentence_terminator(text)
    )
    min_count = max(5, len(texts) / 3, sum(map(has_sentence_terminator, texts)))
    return "".join(sign for sign in signs if signs[sign] > min_count and sign not in letters)


class _FullStopStatistics:
    """Counts of the contexts of full stops, after Kiss and Strunk (2006)."""

    def __init__(self, texts: Sequence[str]):
        # For each word with a full stop: the words that follow it, and the lines that it ends.
        self._next_words: dict[str, list[str]] = defaultdict(list)
        self._final_counts: Counter[str] = Counter()
        self._next_words_of_numbers: dict[bool, list[str]] = {False: [], True: []}  # By `is_year`.
        # The words that do not start in lower case, inside a sentence and at its start.
        self._inner_counts: Counter[str] = Counter()
        self._initial_counts: Counter[str] = Counter()
        for text in texts:
            chunks = ["", *text.split(), ""]
            for previous, chunk, following in zip(chunks, chunks[1:], chunks[2:], strict=False):
                if not (chunk.isalpha() and is_lowercase_word(chunk)):
                    self._add_chunk(previous, chunk, following)
        self._stop_count = sum(map(len, self._next_words.values()))
        is_terminated = [*map(has_sentence_terminator, texts)]
        line_count = sum(is_terminated)
        # A lower-case word shows that a sentence continues only if few sentences start with one.
        first_words = map(get_first_word, compress(texts, [True, *is_terminated]))
        self._has_capitals = 3 * sum(map(is_lowercase_word, first_words)) <= line_count
        # The probability that the last word of a sentence ends a line.
        self._final_probability = line_count / (line_count + self._stop_count + 1)

    def _add_chunk(self, previous: str, chunk: str, following: str) -> None:
        is_inner = previous[-1:].isalnum() or previous[-1:] == ","
        if not is_lowercase_word(word := chunk if chunk.isalpha() else get_first_word(chunk)):
            if is_inner:
                self._inner_counts[word] += 1
            elif not previous or (len(previous) > 5 and has_sentence_terminator(previous)):
                self._initial_counts[word] += 1
        if "." in chunk and (match := _DOTTED_WORD.fullmatch(chunk)):
            next_word = match[2].strip(")") or get_first_word(following)
            if match[1].isdecimal():
                if is_inner and following:
                    is_year = len(match[1]) > MAX_ORDINAL_DIGITS
                    self._next_words_of_numbers[is_year].append(next_word)
            elif following:
                self._next_words[fold_word(match[1])].append(next_word)
            else:
                self._final_counts[fold_word(match[1])] += 1

    def find_starters(self) -> tuple[str, ...]:
        """Return the words whose capitalized form is frequent, and mostly starts a sentence."""
        words = (
            fold_word(word)
            for word, count in self._initial_counts.most_common()
            if word[:1].isalpha() and count >= max(2, 3 * self._inner_counts[word])
        )
        return (*dict.fromkeys(words),)[:MAX_STARTERS]

    def find_abbreviations(self, word_counts: Counter[str]) -> dict[str, bool]:
        """Return whether each abbreviation never ends a sentence, most frequent first."""
        counts: Counter[tuple[str, bool]] = Counter()
        for word, next_words in self._next_words.items():
            count, final_count = len(next_words), self._final_counts[word]
            total = count + final_count
            if len(word) > MAX_ABBREVIATION_CHARACTERS or 3 * total < 2 * word_counts[word]:
                continue
            # After a long word, a number is more often the year that starts a sentence.
            counts_numbers = len(word) < 5 and count > 2
            continuation_count = sum(
                counts_numbers
                if following[0].isdigit()
                else not following[0].isalpha() or is_lowercase_word(following)
                for following in filter(None, next_words)
            )
            continues = self._has_capitals and continuation_count >= max(2, 2 * total / 3)
            # A verb that ends sentences also always has a full stop, but it ends lines too.
            context_count, probability = len({*next_words}), self._final_probability
            is_never_final = context_count > 2 and 10 * final_count <= total * probability
            is_never_final &= (1 - probability) ** context_count < MAX_CHANCE_PROBABILITY
            is_title = len(word) < 4 and word.islower() and count >= word_counts[word]
            is_title &= min(self._inner_counts[word.title()], context_count) > 2
            if continues or is_never_final or is_title:
                counts[word, is_never_final or is_title] = count
        return dict(item for item, _ in counts.most_common(MAX_WORDS))

    def has_ordinals(self) -> bool:
        """Return whether the sentence mostly continues after a short number with a full stop."""
        words, words_after_years = self._next_words_of_numbers.values()
        count = sum(map(is_lowercase_word, words + words_after_years)) * self._has_capitals
        noun_count = sum(  # German has a capitalized noun there.
            word[:1].isupper() and self._inner_counts[word] > self._initial_counts[word]
            for word in words
        )
        # If nearly every line is one sentence, a full stop inside a line ends none.
        is_line_based = self._final_probability > 0.9 and len(words) > max(1, self._stop_count / 4)
        min_count = max(2, len(words) / 2)
        return count >= min_count or count + noun_count > min_count or is_line_based


class _GoldEvidence:
    """How often gold tokens include a sign (`joined`) or have a boundary next to it (`split`)."""

    def __init__(self) -> None:
        self.sentence_count = 0
        self._joined: dict[str, Counter[str]] = defaultdict(Counter)  # By `Orthography` field.
        self._split: dict[str, Counter[str]] = defaultdict(Counter)

    def add_sentence(self, text: str, tokens: Sequence[tuple[int, int]]) -> None:
        self.sentence_count += 1
        boundaries = {offset for span in tokens for offset in span}

        def add_vote(field: str, value: str, is_positive: bool) -> None:
            (self._joined if is_positive else self._split)[field][value] += 1

        for edge in find_edge_apostrophes(text):
            if (is_joined := edge.boundary not in boundaries) or not edge.is_paired:
                add_vote("words", fold_word(edge.word), is_joined)
        for chunk in regex.finditer(r"\S*[^\p{L}\p{M}\s]\S*", text):
            if len(chunk[0]) > _MAX_CHUNK_CHARACTERS or _ADDRESS.search(chunk[0]):
                continue
            for run in _SIGN_RUN.finditer(text, *chunk.span()):
                before, signs, after = run.groups("")
                position = "initial" if not before else "medial" if after else "final"
                edges = [run.start(2)] * bool(before) + [run.end(2)] * bool(after)
                for sign in {*signs} if edges else ():
                    add_vote(position, sign, boundaries.isdisjoint(edges))
            core = _strip_punctuation(chunk[0])
            start = chunk.start() + chunk[0].index(core)
            for field, pattern, group in ("proclitics", _PROCLITIC, 1), ("enclitics", _ENCLITIC, 2):
                if match := pattern.fullmatch(core):
                    # `a-b` may also be three tokens.
                    offset, step = start + match.end(1), 1 if group == 2 else -1
                    is_clitic = offset in boundaries and offset + step not in boundaries
                    add_vote(field, fold_word(match[group]), is_clitic)
            next_character = text[chunk.end() + 1 : chunk.end() + 2]
            if next_character.isalnum() and (match := _DOTTED_WORD.fullmatch(chunk[0])):
                is_joined = chunk.start() + match.end(1) not in boundaries
                if match[1].isdecimal():
                    if chunk.start():  # Not an item number.
                        add_vote("flags", "has_ordinals", is_joined)
                elif is_joined or (len(match[1]) < 4 and not next_character.isupper()):
                    add_vote("abbreviations", fold_word(match[1]), True)
                    if next_character.isupper():
                        add_vote("prefix_abbreviations", fold_word(match[1]), True)
                    add_vote("flags", "attaches_full_stop", is_joined)

    def apply(self, orthography: Orthography) -> Orthography:
        """Return `orthography` with what most votes support, and without what they contradict."""

        def update_values(field: str, values: Iterable[str], min_count: int = 1) -> list[str]:
            joined, split = self._joined[field], self._split[field]
            retained = [v for v in values if split[v] < max(min_count, 3 * joined[v])]
            added = [value for value, count in joined.most_common() if count > split[value]]
            return [*dict.fromkeys(retained + added)]

        changes: dict[str, object] = {
            field: tuple(update_values(field, getattr(orthography, field))[: 2 * MAX_WORDS])
            for field in (
                "words",
                "proclitics",
                "enclitics",
                "abbreviations",
                "prefix_abbreviations",
            )
        }
        for position, index in ("initial", 0), ("final", -1):
            for votes in self._joined, self._split:
                votes[position]["'"] = sum(word[index] == "'" for word in votes["words"])
            if self._joined[position]["'"] < 2:  # One word is no evidence about others.
                self._split[position]["'"] += self._joined[position].pop("'")
        for position in POSITIONS:
            signs = update_values(position, getattr(orthography, position), MIN_COUNTEREXAMPLES)
            changes[position] = "".join(sorted({*signs} - {*orthography.non_letters}))
        names = ("has_ordinals", "attaches_full_stop")
        flags = update_values("flags", [name for name in names if getattr(orthography, name)], 2)
        changes |= {name: name in flags for name in names}
        changes["gold_sentence_count"] = max(self.sentence_count, orthography.gold_sentence_count)
        return orthography.model_copy(update=changes)
