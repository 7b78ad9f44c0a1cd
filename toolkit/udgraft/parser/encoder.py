"""A Hugging Face encoder that returns every layer's output at each word's first subword."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from udgraft.errors import InputError
from udgraft.io.files import path_exists
from udgraft.parser.batching import select_batch_size
from udgraft.parser.collation import (
    PACKABLE_MODEL_TYPES,
    WindowBatch,
    collate_windows,
    enable_packing,
    get_first_position_id,
    move_batch,
)
from udgraft.parser.encoder_loading import (
    check_frozen_layers,
    find_layers,
    load_config,
    silence_transformers,
    translate_load_errors,
    truncate_layers,
)
from udgraft.parser.language_identification import LanguageIdentifier
from udgraft.parser.packed_layers import FrozenLayerCache, run_last_layer, run_layers
from udgraft.parser.precision import create_autocast_context
from udgraft.parser.sharding import save_layer_shards
from udgraft.parser.tokenization import Subwords, SubwordSplitter, get_lexicon_keys

MAX_WINDOW_SIZE = 512
MAX_FP32_EMBEDDING_VALUES = 2**28  # 1 GiB. LaBSE has more; mBERT and XLM-R have fewer.
IDENTIFIER_FILE = "languages.safetensors"
# cuDNN's attention is excluded: it compiles for each new shape, which nearly every batch has.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# By the bytes of a sentence's subword IDs: one layer's (tokens, hidden size) output for its batch,
# and the row of its first subword.
LayerOutputCache = dict[bytes, tuple[Tensor, int]]


class EncoderBatch(NamedTuple):
    """The input of `Encoder.forward`. Indices refer to the flattened `windows.input_ids`."""

    windows: WindowBatch
    output_indices: Tensor  # (words,) first subwords, then any sentences' CLS tokens
    subword_indices: Tensor  # (subwords,) all but special tokens and padding
    cache_rows: dict[bytes, int]  # if the cache is enabled, for the sentences that fit one window


class Encoder(nn.Module):
    splitter_type = SubwordSplitter

    def __init__(self, transformer: Any, tokenizer: Any):
        super().__init__()
        self.transformer, self.tokenizer, config = transformer, tokenizer, transformer.config
        self.splitter = self._create_splitter()
        self.hidden_size: int = config.hidden_size
        self.layer_count: int = config.num_hidden_layers
        self.precision = torch.float32
        self.input_mask_probability, self._uses_dropout = 0.0, True
        # Resolved once, because the prefetch thread and the main thread both read them.
        self.mask_token_id: int | None = tokenizer.mask_token_id
        self._pad_token_id: int = tokenizer.pad_token_id or 0
        self._frozen_modules: list[nn.Module] = []
        self._cache: tuple[int, LayerOutputCache] | None = None
        self._frozen_cache: FrozenLayerCache | None = None

        enable_packing(transformer)
        position_count = getattr(config, "max_position_embeddings", 0)
        max_length = position_count - get_first_position_id(transformer)
        max_length = min(max_length, MAX_WINDOW_SIZE) if max_length > 0 else MAX_WINDOW_SIZE
        special_count = len(self.splitter.prefix_token_ids) + len(self.splitter.suffix_token_ids)
        self.window_size: int = max_length - special_count

    @classmethod
    def load(
        cls,
        name_or_directory: str | Path,
        layer_count: int | None = None,
        offline: bool = False,
        max_layer_count: int = 0,
    ) -> Self:
        """Load an encoder from the Hub or a directory, truncated to `layer_count` layers.

        `max_layer_count` also truncates it, but accepts an encoder that has fewer layers.
        """
        with translate_load_errors("the encoder", name_or_directory):
            options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
            config = load_config(name_or_directory, layer_count, offline)
            if max_layer_count and not layer_count:
                truncate_layers(config, min(max_layer_count, config.num_hidden_layers))
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name_or_directory, add_prefix_space=True, **options
            )
            if not hasattr(tokenizer, "backend_tokenizer"):
                message = f"its {type(tokenizer).__name__} has no `tokenizers` backend"
                raise InputError(f"unsupported model.encoder: {message}", name_or_directory)
            transformer, loading_info = transformers.AutoModel.from_pretrained(
                name_or_directory,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                **options,
            )
        if missing_keys := [k for k in loading_info["missing_keys"] if not k.startswith("pooler.")]:
            raise InputError(f"the encoder's weights lack {min(missing_keys)}", name_or_directory)
        if hasattr(transformer, "pooler"):
            transformer.pooler = None
        return cls(transformer, tokenizer).load_identifier(Path(name_or_directory))

    def load_identifier(self, directory: Path) -> Self:
        """Load the language identifier that `save` wrote to `directory`, if any. Return `self`."""
        if self.splitter.lexicons or path_exists(directory / IDENTIFIER_FILE):
            self.splitter.language_identifier = LanguageIdentifier.load(directory / IDENTIFIER_FILE)
        return self

    @property
    def special_ids(self) -> list[int]:
        """The token IDs that a batch may contain in addition to its sentences' subwords."""
        token_ids = [*self.splitter.prefix_token_ids, *self.splitter.suffix_token_ids]
        token_ids.append(self._pad_token_id)
        return token_ids if self.mask_token_id is None else [*token_ids, self.mask_token_id]

    def save(self, directory: Path, initial_directory: Path | None = None) -> None:
        """Write the encoder. A very large embedding table is stored in fp16.

        Frozen layers share their files with the stored encoder that this one was loaded from.
        """
        table = self.transformer.get_input_embeddings().weight
        is_large = table.numel() > MAX_FP32_EMBEDDING_VALUES
        weights = {
            name: tensor.half() if is_large and tensor.data_ptr() == table.data_ptr() else tensor
            for name, tensor in self.transformer.state_dict().items()
        }
        with silence_transformers():
            if self._frozen_modules and self.transformer.config.model_type in PACKABLE_MODEL_TYPES:
                self.transformer.config.save_pretrained(directory)
                save_layer_shards(weights, directory, initial_directory)
            else:
                self.transformer.save_pretrained(directory, state_dict=weights)
            self.tokenizer.save_pretrained(directory)
        if identifier := self.splitter.language_identifier:
            identifier.save(directory / IDENTIFIER_FILE)

    def add_words(self, words: Sequence[str], embeddings: Tensor) -> None:
        """Add a token for each of the normalized `words`, with (words, size) `embeddings`."""
        token_ids = dict(zip(words, self._append_embeddings(embeddings), strict=True))
        # The tokenizer's own added tokens would also match inside longer words.
        self._update_splitter(whole_words={**self.splitter.whole_words, **token_ids})

    def add_lexicon(self, language: str, words: Sequence[str], embeddings: Tensor) -> None:
        """Add tokens for `words`, which are used only in sentences of `language`.

        Where several words share a key, the first one takes precedence.
        """
        lexicon: dict[str, int] = {}
        for word, token_id in zip(words, self._append_embeddings(embeddings), strict=True):
            for key in get_lexicon_keys(word):
                lexicon.setdefault(key, token_id)
        lexicon.pop(" ", None)  # The key of a word that has only marks and modifier letters.
        if words:
            self._update_splitter(lexicons={**self.splitter.lexicons, language: lexicon})

    def enable_transliteration(self) -> None:
        self._update_splitter(transliterate=True)

    def _append_embeddings(self, embeddings: Tensor) -> range:
        """Append (tokens, size) `embeddings` to the embedding table, and return their IDs."""
        table = self.transformer.get_input_embeddings()
        first_id = len(table.weight)
        if len(embeddings):
            weights = torch.cat([table.weight.data, embeddings.to(table.weight)])
            table.weight = nn.Parameter(weights, table.weight.requires_grad)
            table.num_embeddings = self.transformer.config.vocab_size = len(weights)
        return range(first_id, len(table.weight))

    def _update_splitter(self, **config_fields: Any) -> None:
        self.transformer.config.update(config_fields)
        identifier, self.splitter = self.splitter.language_identifier, self._create_splitter()
        self.splitter.language_identifier = identifier

    def _create_splitter(self) -> SubwordSplitter:
        config = self.transformer.config
        whole_words, lexicons = (getattr(config, name, {}) for name in ("whole_words", "lexicons"))
        transliterate = getattr(config, "transliterate", False)
        return self.splitter_type(self.tokenizer, whole_words, lexicons, transliterate)

    def set_dropout(self, probability: float, input_mask_probability: float) -> None:
        self.input_mask_probability, self._uses_dropout = input_mask_probability, probability > 0
        for module in self.transformer.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability

    def freeze_parameters(self, layer_count: int, freeze_embeddings: bool) -> None:
        """Freeze the word embeddings, or all embeddings and the first `layer_count` layers."""
        self.transformer.get_input_embeddings().requires_grad_(not freeze_embeddings)
        if not layer_count:
            return
        layers = find_layers(self.transformer)[:layer_count]
        check_frozen_layers(layer_count, len(layers))
        embeddings = getattr(self.transformer, "embeddings", None)
        self._frozen_modules = [embeddings or self.transformer.get_input_embeddings(), *layers]
        for module in self._frozen_modules:
            module.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()  # Dropout in a frozen layer only adds noise.
        return self

    @contextmanager
    def cache_layer_output(self, layer: int) -> Iterator[LayerOutputCache]:
        """Yield a cache that receives `layer`'s output for each sentence that fits one window."""
        self._cache = (min(layer, self.layer_count), {})
        try:
            yield self._cache[1]
        finally:
            self._cache = None

    @contextmanager
    def cache_frozen_layers(self, sentences: Iterable[Subwords]) -> Iterator[None]:
        """Compute the frozen layers' output for `sentences` once, and reuse it within the block.

        Nested blocks share one cache. Only a BERT or RoBERTa encoder on a CPU has one.
        """
        outer_cache, transformer = self._frozen_cache, self.transformer
        is_supported = transformer.config.model_type in PACKABLE_MODEL_TYPES
        try:
            if self._frozen_modules and is_supported and transformer.device.type == "cpu":
                layer_count = len(self._frozen_modules) - 1
                cache = outer_cache or FrozenLayerCache(
                    transformer, layer_count, self._pad_token_id
                )
                windows = [s.ids for s in sentences if len(s.ids) <= self.window_size]
                self.train(self.training)._frozen_cache = cache
                with create_autocast_context(self.precision, transformer.device):
                    cache.add_windows(self._add_special_tokens(windows))
            yield
        finally:
            self._frozen_cache = outer_cache

    def select_batch_size(self, extra_value_count: int = 0) -> int:
        """Return the subwords in an inference batch, given other modules' floats per subword."""
        # One layer's intermediate values, and several copies of every layer's output.
        value_count = self.hidden_size * (16 + 4 * self.layer_count) + extra_value_count
        return select_batch_size(self.transformer.device, 4 * value_count)

    def collate_windows(self, windows: Sequence[NDArray[np.integer]]) -> WindowBatch:
        """Return the transformer's input for `windows`, with special tokens added to each."""
        sequences = self._add_special_tokens(windows)
        return collate_windows(sequences, self.transformer, self._pad_token_id)

    def _add_special_tokens(
        self, windows: Sequence[NDArray[np.integer]]
    ) -> list[NDArray[np.int64]]:
        prefix = np.array(self.splitter.prefix_token_ids, np.int64)
        suffix = np.array(self.splitter.suffix_token_ids, np.int64)
        return [np.concatenate([prefix, window, suffix]) for window in windows]

    def collate_sentences(
        self, sentences: Sequence[Subwords], include_cls: bool = False
    ) -> EncoderBatch:
        """Return a host batch. `include_cls` appends each sentence's first token to the output."""
        windows: list[NDArray[np.int32]] = []
        first_windows, word_count = [], 0
        positions = np.concatenate([sentence.word_starts for sentence in sentences], dtype=np.int64)
        window_indices = np.zeros_like(positions)
        for token_ids, word_starts, _ in sentences:
            first_windows.append(len(windows))
            words = slice(word_count, word_count := word_count + len(word_starts))
            if len(token_ids) <= self.window_size:
                windows.append(token_ids)
                continue
            starts, window_indices[words] = select_windows(
                len(token_ids), word_starts, self.window_size
            )
            positions[words] -= starts[window_indices[words]]
            windows.extend(token_ids[start : start + self.window_size] for start in starts)
        window_indices += np.repeat(first_windows, [len(each.word_starts) for each in sentences])
        batch = self.collate_windows(windows)
        offsets = batch.offsets + len(self.splitter.prefix_token_ids)
        output_indices = offsets[window_indices] + positions
        if include_cls:
            output_indices = np.append(output_indices, batch.offsets[first_windows])
        lengths = np.array([*map(len, windows)])
        subword_indices = np.arange(lengths.sum())
        subword_indices += np.repeat(offsets - lengths.cumsum() + lengths, lengths)
        cache_rows = {
            sentence.ids.tobytes(): int(offsets[window])
            for sentence, window in zip(sentences, first_windows, strict=True)
            if self._cache and len(sentence.ids) <= self.window_size
        }
        indices = torch.from_numpy(output_indices), torch.from_numpy(subword_indices)
        return EncoderBatch(batch, *indices, cache_rows)

    def forward(self, batch: EncoderBatch, only_layer: int | None = None) -> Tensor:
        """Return (layers, `batch.output_indices`, hidden size). `only_layer` counts from 1."""
        indices, device = batch.output_indices, batch.output_indices.device
        windows = batch.windows._replace(input_ids=self._apply_input_mask(batch))
        last_outputs = []
        with (
            create_autocast_context(self.precision, device),
            sdpa_kernel(_CUDA_ATTENTION) if device.type == "cuda" else nullcontext(),
        ):
            if windows.lengths is None:
                layers = self.transformer(
                    input_ids=windows.input_ids, output_hidden_states=True, **windows.options
                ).hidden_states[-self.layer_count :]
            else:
                known = self._frozen_cache.get_outputs(windows) if self._frozen_cache else []
                # With dropout, fewer rows would change the random masks of a seeded run.
                has_dropout = self.training and self._uses_dropout
                is_pruned = not (has_dropout or self._cache or only_layer)
                is_pruned &= len(known) <= self.layer_count
                layers = run_layers(self.transformer, windows, self.layer_count - is_pruned, known)
                if is_pruned:
                    last_outputs = [run_last_layer(self.transformer, windows, layers[-1], indices)]
                layers = layers[1:]
        if self._cache:
            cached_layer, cache = self._cache
            output = layers[cached_layer - 1].flatten(0, 1)
            cache.update((key, (output, row)) for key, row in batch.cache_rows.items())
        if only_layer:
            layers = [layers[only_layer - 1]]
        outputs = [layer.flatten(0, 1).index_select(0, indices) for layer in layers]
        return torch.stack([output.float() for output in outputs + last_outputs])

    def embed_words(self, sentences: Sequence[Subwords], only_layer: int | None = None) -> Tensor:
        """Collate and encode `sentences`, and return (layers, all words, hidden size)."""
        batch = move_batch(self.collate_sentences(sentences), self.transformer.device)
        return self(batch, only_layer)

    def _apply_input_mask(self, batch: EncoderBatch) -> Tensor:
        """Return the input IDs, in training with random subwords replaced by the mask token.

        This shares dropout's random generator, so it must not run in the prefetch thread.
        """
        input_ids, indices = batch.windows.input_ids, batch.subword_indices
        if not (self.training and self.input_mask_probability) or self.mask_token_id is None:
            return input_ids
        is_masked = torch.rand(len(indices), device=indices.device) < self.input_mask_probability
        flat_ids = input_ids.flatten()
        masked_ids = flat_ids[indices].masked_fill(is_masked, self.mask_token_id)
        return flat_ids.index_copy(0, indices, masked_ids).view_as(input_ids)


def select_windows(
    length: int, positions: NDArray[np.int32], window_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the starts of half-overlapping windows, and each position's most central window."""
    if length <= window_size:
        return np.zeros(1, np.int64), np.zeros(len(positions), np.int64)
    starts = np.append(np.arange(0, length - window_size, window_size // 2), length - window_size)
    centres = starts + (window_size - 1) / 2
    return starts, np.searchsorted((centres[:-1] + centres[1:]) / 2, positions)
