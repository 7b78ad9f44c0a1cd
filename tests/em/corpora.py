import numpy as np

from support import make_sentence
from udgraft.trees.decode import decode


def make_random_corpus(sentence_count, max_length, vocabulary_size=12, decoder="eisner"):
    """Return sentences of Zipf-distributed words, with random trees."""
    generator = np.random.default_rng(sentence_count)
    sentences = []
    for length in generator.integers(1, max_length + 1, sentence_count):
        text = " ".join(f"w{word_id % vocabulary_size}" for word_id in generator.zipf(1.3, length))
        heads = decode(generator.random((length, length + 1)), decoder)
        sentences.append(make_sentence(text, heads.tolist()))
    return sentences
