"""Adaptation of an encoder to raw text by masked language modelling.

The vocabulary is restricted to the subwords that occur in the text, which makes the softmax and
the embedding update cheap enough for a CPU.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from udgraft.distributed.process_group import ProcessGroup
from udgraft.errors import InputError
from udgraft.io.files import read_json, write_atomically
from udgraft.io.logging import logger
from udgraft.parser.collation import WindowBatch
from udgraft.parser.device import choose_device
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import (
    check_encoder,
    get_decoder_input_size,
    translate_load_errors,
)
from udgraft.parser.metadata import ENCODER_DIRECTORY
from udgraft.parser.precision import LENGTH_MULTIPLE, create_autocast_context, select_precision
from udgraft.parser.serialization import copy_file_permissions
from udgraft.runs.recipe import AdaptSettings, Recipe, TrainingSettings, resolve_limit
from udgraft.training.backends import open_allreduce_backend
from udgraft.training.dataset import plan_batches
from udgraft.training.metrics import check_tensorboard
from udgraft.training.trainer import Indices, ParameterGroup, Task, Trainer
from udgraft.training.vocabulary_extension import initialize_embeddings, select_new_words

# Higher than BERT's 15%, because a short run needs more training signal from each sentence.
MASK_PROBABILITY = 0.25
MASK_TOKEN_PROBABILITY, RANDOM_TOKEN_PROBABILITY = 0.8, 0.1
HEAD_LEARNING_RATE = 5e-4
MAX_TEXT_REPETITIONS = 5  # More would overfit a text of a few hundred sentences.
TRAINING_SETTINGS = TrainingSettings(
    epochs=1, schedule="linear", warmup_epochs=0.06, frozen_epochs=0, weight_decay=0.01, keep="last"
)

TokenIds = NDArray[np.int32]


class MaskedLmBatch(NamedTuple):
    """The input of `MaskedLm.forward`. All IDs are rows of the restricted vocabulary."""

    windows: WindowBatch
    masked_indices: Tensor  # (masked tokens and alignment padding,) into the flattened windows
    targets: Tensor  # (masked tokens,)
    normalizer: float  # the expected number of masked tokens in the global batch


class RestrictedVocabulary(nn.Module):
    """The input embeddings and the output layer, which are tied unless `output` is given.

    The `new` words' rows are a separate parameter, with a higher learning rate than `known`.
    """

    def __init__(self, known: Tensor, new: Tensor, bias: Tensor, output: Tensor | None):
        super().__init__()
        self.known, self.new, self.bias = map(nn.Parameter, (known, new, bias))
        self.output = None if output is None else nn.Parameter(output)

    def concatenate_embeddings(self) -> Tensor:
        return torch.cat([self.known, self.new])

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.concatenate_embeddings() if self.output is None else self.output
        return functional.linear(hidden_states, weight, self.bias)


class MaskedLm(nn.Module):
    """`encoder` under the masked-LM head of `encoder_source`, or under a new one if it has none."""

    def __init__(self, encoder: Encoder, encoder_source: Path | str, sentences: Sequence[TokenIds]):
        super().__init__()
        self.encoder = encoder
        table = encoder.transformer.get_input_embeddings().weight.requires_grad_(False)
        counts = np.bincount(np.concatenate(sentences), minlength=len(table))
        self.token_ids = ids = np.union1d(np.flatnonzero(counts), encoder.special_ids)  # sorted
        is_new = ids >= len(table) - len(encoder.splitter.whole_words)
        bias = torch.from_numpy(np.log((counts[ids] + 0.1) / counts.sum()) / 2).float()
        with translate_load_errors("the masked-LM head of", encoder_source):
            model = transformers.AutoModelForMaskedLM.from_pretrained(
                encoder_source, dtype=torch.float32
            )
        output = None
        if get_decoder_input_size(model) != table.shape[1]:  # As in RemBERT.
            rows = model.get_output_embeddings().weight.detach()
            new_rows = rows.mean(0).expand(is_new.sum(), -1)
            output = torch.cat([rows[ids[~is_new]], new_rows])
        self.vocabulary = RestrictedVocabulary(
            table[ids[~is_new]], table[ids[is_new]], bias, output
        )
        self.model: Any = model
        setattr(model, model.base_model_prefix, encoder.transformer)
        model.set_output_embeddings(self.vocabulary)

    def forward(self, batch: MaskedLmBatch) -> Tensor:
        """Return the cross-entropy, summed over the masked tokens of `batch`."""

        def select_masked_tokens(_module: nn.Module, _inputs: Any, output: Any) -> None:
            hidden_states = output.last_hidden_state.flatten(0, 1)
            output.last_hidden_state = hidden_states[batch.masked_indices][None]

        with (
            self.encoder.transformer.register_forward_hook(select_masked_tokens),
            create_autocast_context(self.encoder.precision, batch.targets.device),
        ):
            table = self.vocabulary.concatenate_embeddings()
            embeddings = functional.embedding(batch.windows.input_ids, table)
            logits = self.model(inputs_embeds=embeddings, **batch.windows.options).logits
        logits = logits[0, : len(batch.targets)].float()
        return functional.cross_entropy(logits, batch.targets, reduction="sum")

    @torch.no_grad()
    def store_embeddings(self) -> None:
        """Copy the trained rows into the encoder's full embedding table."""
        table = self.encoder.transformer.get_input_embeddings().weight
        table[self.token_ids] = self.vocabulary.concatenate_embeddings()


class MaskedLmTask(Task[MaskedLmBatch]):
    """One epoch over `sentences`. A sentence's masks depend only on the seed and its index."""

    description, settings = "Adapting", TRAINING_SETTINGS
    uses_dropout = False  # Masking already regularizes, and dropout is slow on a CPU.
    model: MaskedLm

    def __init__(self, model: MaskedLm, sentences: Sequence[TokenIds], recipe: Recipe):
        self.model, self.encoder, self.loss_history = model, model.encoder, []
        self._sentences, self._recipe, vocabulary = sentences, recipe, model.vocabulary
        self.lengths = np.array([*map(len, sentences)])
        pretrained = [*(p for p in model.encoder.parameters() if p.requires_grad), vocabulary.known]
        assigned = {*pretrained, vocabulary.new}
        head = [p for p in model.parameters() if p.requires_grad and p not in assigned]
        self.parameter_groups = [
            ParameterGroup("encoder", pretrained, recipe.adapt.encoder_rate, is_encoder=True),
            ParameterGroup("embedding", [vocabulary.new], recipe.adapt.embedding_rate),
            ParameterGroup("head", head, HEAD_LEARNING_RATE),
        ]

    def plan_epoch(self, epoch: int) -> list[Indices]:
        generator = np.random.default_rng(self._recipe.seed)
        max_subwords = self._recipe.adapt.batch_subwords
        return plan_batches(np.arange(len(self.lengths)), self.lengths, max_subwords, generator)

    def get_token_ids(self, indices: Indices) -> TokenIds:
        return np.concatenate([self._sentences[index] for index in indices])

    def collate_micro_batches(
        self, indices: Indices, subsets: list[Indices]
    ) -> list[MaskedLmBatch]:
        normalizer = MASK_PROBABILITY * int(self.lengths[indices].sum())
        return [self._collate_sentences(subset, normalizer) for subset in subsets]

    def compute_loss(self, batch: MaskedLmBatch) -> Tensor:
        return self.model(batch) / batch.normalizer

    def evaluate_model(self, description: str) -> dict[str, float]:
        """Return the mean training loss over the first and the last tenth of the steps."""
        losses = self.loss_history or []
        count = max(len(losses) // 10, 1)
        first_loss, last_loss = np.nanmean([losses[:count], losses[-count:]], axis=1).tolist()
        logger.info("The masked-LM loss went from %.2f to %.2f.", first_loss, last_loss)
        return {"first_loss": first_loss, "last_loss": last_loss}

    def _collate_sentences(self, indices: Indices, normalizer: float) -> MaskedLmBatch:
        inputs, masks = zip(*map(self._mask_sentence, indices.tolist()), strict=True)
        windows, find_rows = self.encoder.collate_windows(inputs), self.model.token_ids.searchsorted
        offsets = windows.offsets + len(self.encoder.splitter.prefix_token_ids)
        masked_indices = np.concatenate(
            [offset + np.flatnonzero(mask) for offset, mask in zip(offsets, masks, strict=True)]
        )
        targets = self.get_token_ids(indices)[np.concatenate(masks)]
        return MaskedLmBatch(
            windows._replace(input_ids=torch.from_numpy(find_rows(windows.input_ids.numpy()))),
            torch.from_numpy(np.pad(masked_indices, (0, -len(targets) % LENGTH_MULTIPLE))),
            torch.from_numpy(find_rows(targets)),
            normalizer,
        )

    def _mask_sentence(self, index: int) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
        """Return the corrupted token IDs of sentence `index`, and the mask of those to predict."""
        token_ids, mask_token_id = self._sentences[index], self.encoder.mask_token_id or 0
        generator = np.random.default_rng(self._recipe.seed * len(self._sentences) + index)
        is_masked = generator.random(len(token_ids)) < MASK_PROBABILITY
        samples = generator.random(len(token_ids))
        random_ids = generator.choice(self.model.token_ids, len(token_ids))
        corrupted = np.where(samples > 1 - RANDOM_TOKEN_PROBABILITY, random_ids, token_ids)
        corrupted = np.where(samples < MASK_TOKEN_PROBABILITY, mask_token_id, corrupted)
        return np.where(is_masked, corrupted, token_ids), is_masked


def adapt_encoder(
    recipe: Recipe,
    encoder_source: Path | str,
    text_paths: Sequence[Path],
    run_directory: Path,
    process_group: ProcessGroup,
) -> dict[str, Any]:
    """Adapt an encoder, or resume doing so, write `run_directory/encoder`, and return statistics.

    Each of the `text_paths` is a JSON file with one language's `sentences` and `glosses`.
    """
    texts = [text for text in map(read_json, text_paths) if text["sentences"]]
    check_tensorboard(recipe.machine.tensorboard)
    check_encoder(encoder_source, recipe, will_adapt=bool(texts))
    device = choose_device(process_group)
    encoder = Encoder.load(encoder_source, resolve_limit(recipe.model.layers))
    results: dict[str, Any] = {"new_words": 0, "steps": 0}
    if texts:
        if encoder.mask_token_id is None:
            message = "model.encoder has no mask token, so it cannot be adapted"
            raise InputError(f"{message}; set adapt.subwords=0", encoder_source)
        word_count = _add_new_words(encoder, texts, recipe.adapt)
        split_words, window_size = encoder.splitter.split_words, encoder.window_size
        corpora = [
            [split_words(forms).ids[:window_size] for forms in t["sentences"]] for t in texts
        ]
        sentences = sample_sentences(corpora, recipe.adapt.subwords, recipe.seed)
        logger.info(f"Adapting to {len(sentences):,} sentences, with {word_count:,} new words.")

        torch.manual_seed(recipe.seed)
        encoder.precision = select_precision(device, recipe.machine.precision)
        model = MaskedLm(encoder, encoder_source, sentences).to(device)
        with open_allreduce_backend(process_group, device, recipe.machine.backend) as allreduce:
            task = MaskedLmTask(model, sentences, recipe)
            summary = Trainer(task, recipe, run_directory, process_group, allreduce).train_model()
        model.store_embeddings()
        results = {"new_words": word_count, "steps": summary["steps"], **summary["dev"]}
    process_group.run_on_rank_zero(lambda: _save_encoder(encoder, run_directory))
    return results


def sample_sentences(
    corpora: Sequence[Sequence[TokenIds]], subword_count: int, seed: int
) -> list[TokenIds]:
    """Return `subword_count` subwords' worth of each of the `corpora`, repeating short ones."""
    generator, sample = np.random.default_rng(seed), []
    for sentences in corpora:
        lengths = np.array([*map(len, sentences)])
        repetitions = min(math.ceil(subword_count / lengths.sum()), MAX_TEXT_REPETITIONS)
        order = np.concatenate([generator.permutation(len(lengths)) for _ in range(repetitions)])
        sentence_count = lengths[order].cumsum().searchsorted(subword_count) + 1
        sample += [sentences[index] for index in order[:sentence_count]]
    return sample


def _add_new_words(encoder: Encoder, texts: Sequence[Any], settings: AdaptSettings) -> int:
    """Add one token for each new word of any of the `texts`, and return the number added."""
    glosses: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for word in select_new_words(encoder, text["sentences"], settings):
            glosses[word].update(text["glosses"].get(word, {}))
    encoder.add_words([*glosses], initialize_embeddings(encoder, [*glosses], glosses))
    return len(glosses)


def _save_encoder(encoder: Encoder, run_directory: Path) -> None:
    with write_atomically(run_directory / ENCODER_DIRECTORY) as temporary_path:
        encoder.save(temporary_path)
        copy_file_permissions(temporary_path, "config.json")
