"""Removal of the subwords that a language does not need from an encoder's vocabulary.

A language's known subwords cover only about 85% of the words of a new text. An embedding encodes
its subword's language, so a linear discriminant between the known subwords and the whole table
finds most of the others. Every character is retained, so any word can still be spelled.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.models import Unigram, WordPiece
from torch import Tensor

from udgraft.io.files import read_json, write_json
from udgraft.parser.encoder import Encoder

COVARIANCE_SAMPLE_SIZE = 20_000
COVARIANCE_SHRINKAGE = 0.01
_SENTENCEPIECE_PREFIX = "▁"
# These duplicate `tokenizer.json`, and would be stale.
_LEGACY_TOKENIZER_PATTERNS = ("vocab.txt", "*.model", "added_tokens.json")


class SubwordSelector:
    """Selects IDs of `encoder`'s tokenizer. Lexicon and whole-word tokens are not among them."""

    def __init__(self, encoder: Encoder):
        self._encoder, self._backend = encoder, encoder.tokenizer.backend_tokenizer
        self._vocabulary: dict[str, int] = self._backend.get_vocab()
        self.token_count = 1 + max(self._vocabulary.values())
        table = encoder.transformer.get_input_embeddings().weight
        self._embeddings = table.detach()[: self.token_count]

    @property
    def supports_pruning(self) -> bool:
        """False for BPE, in which a token also requires all the merges that lead to it."""
        return isinstance(self._backend.model, WordPiece | Unigram)

    def select_ids(self, counts_by_language: Iterable[Mapping[int, int]], limit: int) -> set[int]:
        """Return the required IDs, and `limit` others for each language's subword counts."""
        required_ids = self._required_ids
        optional_ids = np.setdiff1d(np.arange(self.token_count), [*required_ids])
        selected_ids = set(required_ids)
        for id_counts in counts_by_language:
            counts = np.array([id_counts.get(token_id, 0) for token_id in optional_ids.tolist()])
            # A language that the encoder can only spell has no known subword but its characters.
            known_ids = optional_ids[counts > 0].tolist() or [*required_ids & {*id_counts}]
            scores = self._score_subwords(known_ids)[optional_ids]
            selected_ids.update(optional_ids[np.lexsort((-scores, -counts))[:limit]].tolist())
        return selected_ids

    def _score_subwords(self, known_ids: list[int]) -> NDArray[np.float32]:
        """Return (tokens,) values of Fisher's discriminant between `known_ids` and all tokens."""
        mean, covariance = self._moments
        direction = torch.linalg.solve(covariance, self._embeddings[known_ids].mean(0) - mean)
        return (self._embeddings @ direction).numpy()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        sample = self._embeddings[:: max(1, self.token_count // COVARIANCE_SAMPLE_SIZE)]
        covariance = sample.T.cov()
        covariance.diagonal().add_(COVARIANCE_SHRINKAGE * covariance.diagonal().mean())
        return sample.mean(0), covariance

    @cached_property
    def _required_ids(self) -> set[int]:
        """The special tokens, and those without which some word would become unknown."""
        encoder, splitter, model = self._encoder, self._encoder.splitter, self._backend.model
        # Tokenizer classes, templates and RoBERTa's positions assume that these IDs are fixed.
        fixed_ids = [*splitter.prefix_token_ids, *splitter.suffix_token_ids]
        fixed_ids += [encoder.tokenizer.unk_token_id or 0, encoder.tokenizer.pad_token_id or 0]
        required_ids = {*range(1 + max(fixed_ids)), *self._backend.get_added_tokens_decoder()}
        is_wordpiece = isinstance(model, WordPiece)
        prefix = model.continuing_subword_prefix if is_wordpiece else _SENTENCEPIECE_PREFIX
        inner_prefix = prefix if is_wordpiece else ""
        inner_characters = {
            token[-1] for token in self._vocabulary if token[:-1] == inner_prefix and token
        }
        for token, token_id in self._vocabulary.items():
            text = token.removeprefix(prefix)
            if is_wordpiece and len(text) == 1 and token != text:
                is_required = self._can_continue_word(text)
            elif is_wordpiece and token == text:
                is_spellable = text[:1] in self._vocabulary and inner_characters >= {*text[1:]}
                is_required = len(text) == 1 or not is_spellable
            else:
                is_required = len(text) <= 1 or not inner_characters >= {*text}
            if is_required or (not is_wordpiece and token.startswith("<0x")):  # Byte fallback.
                required_ids.add(token_id)
        return required_ids

    def _can_continue_word(self, character: str) -> bool:
        """Return False for punctuation and ideographs, which BERT always splits off."""
        text, backend = f"a{character}", self._backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        return not backend.pre_tokenizer or len(backend.pre_tokenizer.pre_tokenize_str(text)) == 1


def count_subwords(encoder: Encoder, word_counts: Mapping[str, int]) -> Counter[int]:
    """Return the counts of the token IDs of the words, tokenized without any lexicon."""
    counts: Counter[int] = Counter()
    for word, count in word_counts.items():
        for token_id in encoder.splitter.split_words([word], language="").ids.tolist():
            counts[token_id] += count
    return counts


def save_pruned_encoder(
    encoder: Encoder, subword_ids: Iterable[int], lexicon_codes: Collection[str], directory: Path
) -> dict[int, int]:
    """Rewrite the weights and JSON files of `encoder` in `directory`, and map old IDs to new ones.

    It retains `subword_ids`, the whole words and the lexicons of `lexicon_codes`, in fp16.
    `encoder` is modified, and cannot be used afterwards.
    """
    splitter, transformer = encoder.splitter, encoder.transformer
    lexicons = {code: ids for code, ids in splitter.lexicons.items() if code in lexicon_codes}
    added_ids = (i for ids in (splitter.whole_words, *lexicons.values()) for i in ids.values())
    new_ids = {old_id: new_id for new_id, old_id in enumerate(sorted({*subword_ids, *added_ids}))}

    table, config = transformer.get_input_embeddings(), transformer.config
    table.weight.data, config.vocab_size = table.weight.data[[*new_ids]], len(new_ids)
    for key, value in config.to_dict().items():
        if key.endswith("_token_id") and isinstance(value, int):
            setattr(config, key, new_ids.get(value))
    config.whole_words = _renumber_values(splitter.whole_words, new_ids)
    config.lexicons = {code: _renumber_values(ids, new_ids) for code, ids in lexicons.items()}
    for path in directory.glob("model*.safetensors*"):
        path.unlink()
    transformer.save_pretrained(directory, state_dict=convert_to_fp16(transformer.state_dict()))
    if any(token_id not in new_ids for token_id in range(len(encoder.tokenizer))):
        _prune_tokenizer_files(directory, new_ids)
    return new_ids


def convert_to_fp16(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` with each floating-point tensor in fp16, unless it would overflow."""
    return {
        name: half if tensor.is_floating_point() and (half := tensor.half()).isfinite().all()
        else tensor
        for name, tensor in weights.items()
    }  # fmt: skip


def _renumber_values(token_ids: Mapping[str, int], new_ids: Mapping[int, int]) -> dict[str, int]:
    return {token: new_ids[old_id] for token, old_id in token_ids.items() if old_id in new_ids}


def _prune_tokenizer_files(directory: Path, new_ids: Mapping[int, int]) -> None:
    fields = read_json(path := directory / "tokenizer.json")
    model = fields["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = _renumber_values(model["vocab"], new_ids)
    else:
        model["vocab"] = [entry for old_id, entry in enumerate(model["vocab"]) if old_id in new_ids]
    for token in fields["added_tokens"]:
        token["id"] = new_ids[token["id"]]
    write_json(path, fields)

    fields = read_json(path := directory / "tokenizer_config.json")
    if tokens := fields.get("added_tokens_decoder"):
        fields["added_tokens_decoder"] = {new_ids[int(i)]: token for i, token in tokens.items()}
        write_json(path, fields)
    for pattern in _LEGACY_TOKENIZER_PATTERNS:
        for path in directory.glob(pattern):
            path.unlink()
