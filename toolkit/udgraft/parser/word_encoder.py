"""The encoder of a distilled model: a small BiLSTM with one position for each word.

A word's input is its subwords' frozen embeddings, which come from the large model and so cover
unseen words, plus trained embeddings of its affixes and its shape. In `Subwords.ids`, each word's
subwords are followed by its features, which have the negative IDs `~index`.
"""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from udgraft.errors import InputError
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import translate_load_errors
from udgraft.parser.heads import SentenceDropout
from udgraft.parser.pruning import convert_to_fp16
from udgraft.parser.tokenization import Subwords, SubwordSplitter, get_lexicon_keys

WEIGHTS_FILE = "model.safetensors"
PREFIX_LENGTHS, SUFFIX_LENGTHS = (1, 2, 3), (1, 2, 3, 4)
MAX_SHAPE_LENGTH = 4
# A rarer feature gets no embedding, so that rare training words resemble unseen ones.
MIN_FEATURE_COUNT = 5
MAX_FEATURES = 20_000
FEATURE_INITIAL_SCALE = 0.1
# A word has about ten IDs, and an LSTM is efficient only with many sentences in a batch.
BATCH_SIZE_FACTOR = 20


def extract_features(form: str) -> list[str]:
    """Return the features of `form`: its lower-case spelling, its shape, and its affixes."""
    word = get_lexicon_keys(form)[0]
    categories = map(unicodedata.category, unicodedata.normalize("NFC", form))
    shape = [category for category, _ in groupby(categories)][:MAX_SHAPE_LENGTH]
    return [
        f"word {word}",
        f"shape {''.join(shape)}",
        *(f"prefix{length} {word[:length]}" for length in PREFIX_LENGTHS),
        *(f"suffix{length} {word[-length:]}" for length in SUFFIX_LENGTHS),
    ]


def select_features(word_counts: Mapping[str, int]) -> list[str]:
    """Return the features that get an embedding, most frequent first."""
    counts: Counter[str] = Counter()
    for form, count in word_counts.items():
        counts.update(dict.fromkeys(extract_features(form), count))
    return [name for name, count in counts.most_common(MAX_FEATURES) if count >= MIN_FEATURE_COUNT]


class FeatureSplitter(SubwordSplitter):
    """Appends the IDs of each word's features to those of its subwords."""

    feature_ids: Mapping[str, int]

    def _encode_word(self, form: str, language: str | None = None) -> list[int]:
        feature_ids = filter(None, map(self.feature_ids.get, extract_features(form)))
        return [*super()._encode_word(form, language), *feature_ids]


class BiLstmConfig(transformers.PreTrainedConfig):
    """Has `vocab_size`, `hidden_size`, `num_hidden_layers` and `features`."""

    model_type = "udgraft-bilstm"


class WordBatch(NamedTuple):
    """The input of `BiLstm`. A cell is an index into the flattened (max length, sentences)."""

    subword_ids: Tensor  # (subwords,)
    subword_offsets: Tensor  # (words,) each word's first index in `subword_ids`
    feature_indices: Tensor  # (features,)
    feature_offsets: Tensor  # (words,) each word's first index in `feature_indices`
    word_by_cell: Tensor  # (2 directions, max length, sentences); arbitrary for padding
    cell_by_word: Tensor  # (2 directions, words)


class BiLstm(nn.Module):
    """The network, with the methods of a transformers model that `Encoder` calls.

    It is no `PreTrainedModel`, because importing that class would double the start-up time.
    """

    def __init__(self, config: Any, subword_embeddings: Tensor):
        super().__init__()
        self.config, size = config, config.hidden_size // 2
        self.subwords = nn.Embedding.from_pretrained(subword_embeddings.float())
        self.projection = nn.Parameter(torch.empty(size, 2 * subword_embeddings.shape[1]))
        nn.init.kaiming_uniform_(self.projection, nonlinearity="linear")
        self.features = nn.Parameter(torch.randn(len(config.features), size))
        self.features.data *= FEATURE_INITIAL_SCALE
        # One module for each direction, because a bidirectional one would read the padding first.
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.LSTM(2 * size if index else size, size) for _ in range(2))
            for index in range(config.num_hidden_layers)
        )
        self.dropout = SentenceDropout(0.0)

    @property
    def device(self) -> torch.device:
        return self.features.device

    def get_input_embeddings(self) -> nn.Embedding:
        return self.subwords

    def save_pretrained(self, directory: Path, state_dict: dict[str, Tensor]) -> None:
        """Write the configuration, and `state_dict` in fp16."""
        self.config.save_pretrained(directory)
        save_file(convert_to_fp16(state_dict), directory / WEIGHTS_FILE)

    def forward(self, batch: WordBatch, mask_probability: float) -> Tensor:
        """Return (layers, words, hidden size). Each input is masked with `mask_probability`."""
        inputs = _normalize_rows(self._embed_words(batch, mask_probability))
        residual, outputs = inputs.repeat(1, 2), []
        for lstms in self.layers.children():
            states = []
            for direction, lstm in enumerate(lstms.children()):
                padded = functional.embedding(batch.word_by_cell[direction], inputs)
                padded = lstm(self.dropout(padded.transpose(0, 1)).transpose(0, 1))[0]
                states.append(padded.flatten(0, 1).index_select(0, batch.cell_by_word[direction]))
            inputs = residual = (residual + _normalize_rows(torch.cat(states, 1))) * 0.5**0.5
            outputs.append(residual)
        return torch.stack(outputs)

    def _embed_words(self, batch: WordBatch, mask_probability: float) -> Tensor:
        table, subword_ids, offsets = self.subwords.weight, batch.subword_ids, batch.subword_offsets
        means = functional.embedding_bag(subword_ids, table, offsets, mode="mean")
        first_subwords = functional.embedding(subword_ids[offsets], table)
        subwords = functional.linear(torch.cat([first_subwords, means], 1), self.projection)
        feature_weights = None
        if mask_probability:
            subwords = subwords * functional.dropout(
                table.new_ones(len(offsets), 1), mask_probability
            )
            ones = table.new_ones(len(batch.feature_indices))
            feature_weights = functional.dropout(ones, mask_probability)
        return subwords + functional.embedding_bag(
            batch.feature_indices,
            self.features,
            batch.feature_offsets,
            mode="sum",
            per_sample_weights=feature_weights,
        )


class WordEncoder(Encoder):
    """An `Encoder` whose `transformer` is a `BiLstm`. It is always trained in fp32."""

    splitter_type = FeatureSplitter

    @classmethod
    def load_directory(cls, directory: Path) -> Self:
        with translate_load_errors("the encoder", directory):
            config = BiLstmConfig.from_pretrained(directory)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                directory, config=config, trust_remote_code=False
            )
            weights = load_file(directory / WEIGHTS_FILE)
            try:
                network = BiLstm(config, weights["subwords.weight"])
                network.load_state_dict(weights)
            except (AttributeError, KeyError, RuntimeError) as error:
                raise ValueError(f"{WEIGHTS_FILE} does not match config.json: {error}") from error
        return cls(network, tokenizer).load_identifier(directory)

    def _create_splitter(self) -> SubwordSplitter:
        splitter: Any = super()._create_splitter()
        features = self.transformer.config.features
        splitter.feature_ids = {name: ~index for index, name in enumerate(features)}
        return splitter

    def freeze_parameters(self, layer_count: int, freeze_embeddings: bool) -> None:
        """Freeze the subword embeddings, and no layer, whatever a recipe for a transformer says."""
        self.transformer.subwords.requires_grad_(False)

    def select_batch_size(self, extra_value_count: int = 0) -> int:
        size = super().select_batch_size(extra_value_count)
        return size * BATCH_SIZE_FACTOR if self.transformer.device.type == "cpu" else size

    def collate_sentences(self, sentences: Sequence[Subwords], include_cls: bool = False) -> Any:
        """Return a `WordBatch` on the host."""
        ids = np.concatenate([sentence.ids for sentence in sentences], dtype=np.int64)
        id_counts, word_counts = np.array([(len(s.ids), len(s.word_starts)) for s in sentences]).T
        word_starts = np.concatenate([sentence.word_starts for sentence in sentences])
        word_starts = word_starts + np.repeat(id_counts.cumsum() - id_counts, word_counts)
        is_feature = ids < 0
        feature_offsets = is_feature.cumsum()[word_starts]  # A word starts with a subword.

        sentence_indices = np.repeat(np.arange(len(sentences)), word_counts)
        word_indices = np.arange(len(word_starts))
        reversed_positions = word_counts.cumsum()[sentence_indices] - 1 - word_indices
        positions = word_counts[sentence_indices] - 1 - reversed_positions
        cell_by_word = np.stack([positions, reversed_positions]) * len(sentences) + sentence_indices
        word_by_cell = np.zeros((2, word_counts.max() * len(sentences)), np.int64)
        np.put_along_axis(word_by_cell, cell_by_word, word_indices[None], axis=1)
        arrays = (
            *(ids[~is_feature], word_starts - feature_offsets, ~ids[is_feature], feature_offsets),
            *(word_by_cell.reshape(2, -1, len(sentences)), cell_by_word),
        )
        return WordBatch(*map(torch.from_numpy, arrays))

    def embed_words(self, sentences: Sequence[Subwords], only_layer: int | None = None) -> Tensor:
        """Raise `InputError`: the word aligner, which calls this, needs a vector per subword."""
        raise InputError("a distilled model cannot align words; use its large model")

    def forward(self, batch: Any, only_layer: int | None = None) -> Tensor:
        """Return (layers, words, hidden size) for a `WordBatch`."""
        return self.transformer(batch, self.input_mask_probability if self.training else 0)


def _normalize_rows(rows: Tensor) -> Tensor:
    return functional.layer_norm(rows, rows.shape[-1:])
