"""The function words of the languages that translations and glosses are usually written in."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import regex

FUNCTION_WORDS = {
    code: frozenset(words.split())
    for code, words in {
        "de": "der die das und ist nicht ein eine ich er sie es zu den dem mit von auf für war "
        "sich dass wir auch im hat",
        "en": "the of and to in is was that it for with he she they you his her not this are at be "
        "have from my we on an",
        "es": "el la los las de del que en un una es por con para no se su al lo le está mi pero "
        "como muy yo",
        "fr": "le la les de des du et est un une que qui dans pour pas il elle je vous ne sur au "
        "avec ce en nous",
        "id": "yang dan di ke dari itu ini tidak dengan untuk saya dia mereka akan ada pada adalah "
        "sudah kami dalam",
        "it": "il lo la gli le di del della che un una è per con non si sono nel ma come ha io da "
        "alla in",
        "pt": "os as de do da dos que em um uma é não para com no na se por ele ela eu foi ao mas "
        "você",
        "ru": "и в не на он она что с я как это по но из у к они мы его был было за от так",
    }.items()
}

MAX_SAMPLE_LINES, MAX_LINE_CHARACTERS = 2000, 300
MIN_TOKEN_FRACTION = 0.15
FEW_TYPES = 2  # With so few distinct function words, twice the fraction is required.
# A language that merely shares a few short words with one of these lacks the others.
MIN_TYPE_COUNT, TOKENS_PER_TYPE = 14, 15
MIN_TYPE_FRACTION = 0.8  # In a word list, each function word occurs once.
MIN_SCORE_RATIO = 1.2

_WORD = regex.compile(r"[\p{L}\p{M}]+")


def identify_metalanguage(lines: Iterable[str]) -> str | None:
    """Return the key of `FUNCTION_WORDS` that `lines` are clearly written in, or else None."""
    sample = islice(filter(None, lines), MAX_SAMPLE_LINES)
    counts = Counter(
        w for line in sample for w in _WORD.findall(line[:MAX_LINE_CHARACTERS].lower())
    )
    token_count = counts.total()
    scores = {code: sum(counts[w] for w in words) for code, words in FUNCTION_WORDS.items()}
    (code, score), (_, second_score) = Counter(scores).most_common(2)
    type_count = len(FUNCTION_WORDS[code] & counts.keys())
    min_type_count = min(MIN_TYPE_COUNT, token_count // TOKENS_PER_TYPE)
    min_score = MIN_TOKEN_FRACTION * token_count * (2 if type_count <= FEW_TYPES else 1)
    is_frequent = score >= min_score and type_count >= min_type_count
    is_complete = type_count >= MIN_TYPE_FRACTION * len(FUNCTION_WORDS[code])
    return code if (is_frequent or is_complete) and score > MIN_SCORE_RATIO * second_score else None
