"""Translation embeddings: a token for each word of a language, made from its aligned translations.

A trained parser then reads the word much as it reads those translations, without any training.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from udgraft.data.sources import TreebankFiles
from udgraft.errors import InputError
from udgraft.io.files import write_atomically
from udgraft.parser.encoder import Encoder
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.parser.tokenization import get_lexicon_keys, normalize_form
from udgraft.runs.recipe import LexiconSettings
from udgraft.training.vocabulary_extension import Glosses
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import has_letters

MAX_TRANSLATIONS = 5
# A word's own subwords have this weight, and more the fewer links it has.
MIN_SUBWORD_WEIGHT = 0.1
IDENTIFIER_SENTENCES = 1000  # of each treebank


@torch.no_grad()
def compute_translation_embeddings(
    encoder: Encoder, glosses: Glosses, settings: LexiconSettings
) -> tuple[list[str], Tensor]:
    """Return the best-aligned words of `glosses`, most links first, with (words, size) rows."""
    table = encoder.transformer.get_input_embeddings().weight

    @cache
    def embed_form(form: str) -> Tensor:
        return table[encoder.splitter.split_words([form], language="").ids.tolist()].mean(0)

    translations: dict[str, Counter[str]] = defaultdict(Counter)
    for word, weights in glosses.items():
        if has_letters(word):
            key = get_lexicon_keys(word)[0]
            translations[key].update({t: w for t, w in weights.items() if has_letters(t)})
    words: list[str] = []
    embeddings: list[Tensor] = []
    for word in sorted(translations, key=lambda word: -translations[word].total()):
        best = dict(translations[word].most_common(MAX_TRANSLATIONS))
        link_count = sum(best.values())
        if link_count < settings.min_links or len(words) == settings.max_words:
            continue
        vectors = torch.stack([*map(embed_form, best)])
        weights = table.new_tensor([*best.values()]) / link_count
        subword_weight = MIN_SUBWORD_WEIGHT + (1 - MIN_SUBWORD_WEIGHT) / (1 + link_count)
        direction = (weights @ vectors).lerp(embed_form(word), subword_weight)
        words.append(word)
        # A mean of vectors is shorter than they are.
        embeddings.append(direction * (weights @ vectors.norm(dim=1)) / direction.norm())
    return words, torch.stack(embeddings) if embeddings else table[:0]


def save_lexicon(path: Path, words: Sequence[str], embeddings: Tensor) -> None:
    encoded_words = torch.tensor([*"\n".join(words).encode()], dtype=torch.uint8)
    with write_atomically(path) as temporary_path:
        tensors = {"words": encoded_words, "embeddings": embeddings.detach().half().cpu()}
        temporary_path.write_bytes(save(tensors))


def load_lexicon(path: Path) -> tuple[list[str], Tensor]:
    """Return the words and the (words, size) embeddings that `save_lexicon` wrote."""
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"corrupt lexicon: {error}", path) from error
    text = tensors["words"].numpy().tobytes().decode()
    return text.split("\n") if text else [], tensors["embeddings"]


def install_lexicons(
    encoder: Encoder, lexicons: Mapping[str, Path], treebanks: Sequence[TreebankFiles]
) -> None:
    """Add the `lexicons` to `encoder`, with an identifier for the languages of `treebanks`."""
    for language, path in lexicons.items():
        encoder.add_lexicon(language, *load_lexicon(path))
    if not (lexicons and encoder.splitter.lexicons) and not any(t.is_synthetic for t in treebanks):
        return
    words: dict[str, list[str]] = defaultdict(list)
    for treebank in treebanks:
        sentences = chain.from_iterable(map(read_conllu, treebank.paths))
        for sentence in islice(sentences, IDENTIFIER_SENTENCES if treebank.text_language else 0):
            words[treebank.text_language] += map(normalize_form, sentence.forms)
    splitter = encoder.splitter
    splitter.language_identifier = LanguageIdentifier.train(words, splitter.language_identifier)
