"""A segmenter that is trained on the tokens, sentences and multiword tokens of a treebank."""
