"""Repeated fine-tuning of one loaded parser on small sets of gold trees."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from udgraft.data.sources import Sources, TreebankFiles
from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.io.files import remove_path
from udgraft.parser.device import choose_device, move_to_device
from udgraft.parser.model import ParserModel
from udgraft.parser.predictor import Predictor
from udgraft.runs.recipe import Recipe
from udgraft.training.dataset import EpochSampler, TrainingDataset, encode_dataset
from udgraft.training.inventories import extend_inventories
from udgraft.training.parser_task import ParserTask
from udgraft.training.trainer import Trainer
from udgraft.treebank.annotation import keep_columns
from udgraft.treebank.conllu import write_conllu
from udgraft.treebank.sentence import Sentence

# `training.epochs` applies up to this many words. More get fewer epochs, by the square root.
REFERENCE_WORD_COUNT = 1000
MIN_EPOCHS = 3


class FineTuner:
    """Trains models of one `language` that each start from `model`, and share its encoder."""

    def __init__(self, model: ParserModel, recipe: Recipe, language: str):
        self._model = move_to_device(model, choose_device(SINGLE_PROCESS), recipe.machine.precision)
        self._language, encoder = language, model.encoder
        frozen_count = min(recipe.training.frozen_layers, encoder.layer_count // 2)
        self._recipe = _replace_training_settings(recipe, frozen_layers=frozen_count)
        encoder.freeze_parameters(frozen_count, recipe.training.freeze_embeddings)
        self._initial_weights = {
            name: parameter.detach().clone()
            for name, parameter in encoder.named_parameters()
            if parameter.requires_grad
        }

    def cache_sentences(self, sentences: Iterable[Sentence]) -> AbstractContextManager[None]:
        """Return a context in which the frozen layers encode each of `sentences` only once."""
        subwords = (self._model.tokenize_words(each.forms, self._language) for each in sentences)
        return self._model.encoder.cache_frozen_layers(subwords)

    def train_model(
        self, sentences: Sequence[Sentence], directory: Path
    ) -> tuple[ParserModel, TrainingDataset]:
        """Train on `sentences`, or resume from `directory`. The previous result becomes invalid."""
        initial_model, epochs = self.restore_model(), self._recipe.training.epochs
        scale = (REFERENCE_WORD_COUNT / sum(len(sentence.words) for sentence in sentences)) ** 0.5
        epochs = min(epochs, max(MIN_EPOCHS, round(scale * epochs)))
        recipe = _replace_training_settings(self._recipe, epochs=epochs)
        path, dataset_directory = directory / "corrections.conllu", directory / "corpus"
        write_conllu(path, sentences)
        name, licence = f"{self._language} corrections", "that of the text and its annotators"
        sources = Sources([TreebankFiles(name, (path,), licence, language=self._language)], [])
        remove_path(dataset_directory)
        encode_dataset(
            dataset_directory,
            sources,
            lambda forms, _: initial_model.tokenize_words(forms, self._language),
            initial_model.labels,
            recipe,
        )
        dataset = TrainingDataset(dataset_directory)
        torch.manual_seed(recipe.seed)
        model = initial_model.extend_labels(dataset.labels, initial_model.vectors)
        splitter = model.encoder.splitter
        model.inventories = extend_inventories(model.inventories, sources.train, splitter)
        sampler = EpochSampler(dataset, recipe, len(dataset.lengths))
        task = ParserTask(model.to(initial_model.device), sampler, SINGLE_PROCESS)
        with self.cache_sentences(sentences):
            Trainer(task, recipe, directory, SINGLE_PROCESS, None).train_model()
        return model, dataset

    def restore_model(self) -> ParserModel:
        """Return the initial model, with the encoder weights that it had before any training."""
        self._model.encoder.load_state_dict(self._initial_weights, strict=False)
        return self._model

    def parse_words(self, model: ParserModel, sentences: Iterable[Sentence]) -> list[Sentence]:
        """Return `model`'s parses of the words of `sentences`, with their `Confidence`."""
        inputs = (keep_columns(model.input_columns, sentence) for sentence in sentences)
        return [*Predictor(model).parse(inputs, confidence=True, language=self._language)]


def _replace_training_settings(recipe: Recipe, **changes: int) -> Recipe:
    return recipe.model_copy(update={"training": recipe.training.model_copy(update=changes)})
