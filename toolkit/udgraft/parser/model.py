"""UDify's architecture: one encoder shared by three taggers and a dependency parser."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from udgraft.errors import InputError
from udgraft.parser.encoder import Encoder, EncoderBatch
from udgraft.parser.heads import (
    ArcScorer,
    AuxiliaryFeatures,
    LayerAttention,
    LinearizationDistanceScorer,
    RelationScorer,
    SentenceDropout,
    Tagger,
)
from udgraft.parser.inventory import LabelInventory
from udgraft.parser.metadata import Labels
from udgraft.parser.tokenization import Subwords, WordVectors
from udgraft.parser.transition_head import TransitionScorer
from udgraft.runs.recipe import DropoutSettings, ModelSettings

TAG_COLUMNS = ("upos", "feats", "lemma")
# Static vectors are scaled relative to this dimension, or Adam's updates would let large vectors
# dominate the encoder's features.
REFERENCE_VECTOR_DIMENSION = 32


class ParserBatch(NamedTuple):
    """The input of `ParserModel.forward`. `words` is the total over the batch's sentences."""

    encoder_batch: EncoderBatch
    node_mask: Tensor  # (sentences, 1 + max words), true for the root and for each word
    sentence_indices: Tensor  # (words,)
    word_indices: Tensor  # (words,) within the sentence, from 0
    static_vectors: Tensor | None  # (words + any CLS tokens, dimensions)
    input_tags: Tensor | None  # (words,) UPOS label IDs; a negative ID selects the predicted tag


@dataclass
class ParserOutput:
    """The scores for a batch. `words` is the total over the batch's sentences."""

    tag_logits: dict[str, Tensor]  # (words, labels) for each column that has labels
    # (words, 1 + max words) log-probabilities of heads, or a `TransitionScorer`'s features
    arc_scores: Tensor
    linearization_scores: Tensor | None  # (words, 1 + max words)
    dependent_features: Tensor  # (words, features) for the relation scorer
    head_features: Tensor  # (sentences, 1 + max words, features) for the relation scorer
    sentence_indices: Tensor  # (words,)


class TaskHeads(nn.Module):
    """All modules above the encoder. The attribute names are keys in the stored weights."""

    from_vectors: nn.Parameter  # (dimensions, hidden size); present only with static vectors

    def __init__(self, layer_count: int, hidden_size: int, settings: ModelSettings, labels: Labels):
        super().__init__()
        self.taggers = nn.ModuleDict(
            {c: Tagger(layer_count, hidden_size, len(labels[c])) for c in TAG_COLUMNS if labels[c]}
        )
        self.attention = LayerAttention(layer_count)
        if settings.upos_input != "none" and not labels["upos"]:
            message = f"model.upos_input={settings.upos_input} needs training data with UPOS tags"
            raise InputError(message)
        self.enrichment = AuxiliaryFeatures(hidden_size, len(labels["upos"]), settings)
        node_size, arc_size = self.enrichment.output_size, settings.arc_size
        self.root = nn.Parameter(torch.randn(node_size))
        self.arcs: ArcScorer | TransitionScorer = (
            ArcScorer(node_size, arc_size, settings.distance_bias)
            if settings.parser == "graph"
            else TransitionScorer(settings.parser, node_size, arc_size)
        )
        self.terms = (
            LinearizationDistanceScorer(node_size, arc_size) if settings.stanza_terms else None
        )
        self.relations = RelationScorer(node_size, settings.relation_size, len(labels["deprel"]))
        self.layer_dropout = nn.Dropout(0.0)
        self.node_dropout = SentenceDropout(0.0)

    def forward(
        self,
        layers: Tensor,
        batch: ParserBatch,
        precision: torch.dtype,
        tag_columns: Container[str],
    ) -> ParserOutput:
        """Score `layers`, which hold the words and then any CLS tokens. Arcs are scored in fp32."""
        layers = self.layer_dropout(layers)
        sentence_indices, word_indices = batch.sentence_indices, batch.word_indices
        words, cls_embeddings = self.attention(layers).tensor_split([len(word_indices)])
        word_layers = layers[:, : len(word_indices)]
        logits = {
            column: tagger(word_layers, precision)
            for column, tagger in self.taggers.items()
            if column in tag_columns
        }
        upos = logits["upos"].argmax(1) if self.enrichment.tags else None
        if upos is not None and batch.input_tags is not None:
            upos = batch.input_tags.where(batch.input_tags >= 0, upos)
        nodes = self.root.repeat(*batch.node_mask.shape, 1)
        words = self.enrichment(words, upos, cls_embeddings, sentence_indices)
        nodes[sentence_indices, 1 + word_indices] = words
        nodes = self.node_dropout(nodes)
        dependents, heads = self.relations.roles(nodes)
        terms = self.terms(nodes) if self.terms else None
        if isinstance(self.arcs, TransitionScorer):
            arc_scores = self.arcs(nodes)
        else:
            arc_scores = self.arcs(nodes, batch.node_mask, terms)[sentence_indices, word_indices]
        return ParserOutput(
            tag_logits=logits,
            arc_scores=arc_scores,
            linearization_scores=None if terms is None else terms[sentence_indices, word_indices],
            dependent_features=dependents[sentence_indices, word_indices],
            head_features=heads,
            sentence_indices=sentence_indices,
        )


class ParserModel(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        settings: ModelSettings,
        labels: Labels,
        vectors: WordVectors | None = None,
    ):
        super().__init__()
        self.settings, self.labels, self.vectors = settings, labels, vectors
        self.encoder = encoder
        self.inventories: dict[str, LabelInventory] = {}  # by language code
        self.heads = TaskHeads(encoder.layer_count, encoder.hidden_size, settings, labels)
        if vectors:  # Zeros, so that adding vectors to a trained model leaves its output unchanged.
            shape = vectors.table.shape[1], encoder.hidden_size
            self.heads.from_vectors = nn.Parameter(torch.zeros(shape))

    @property
    def predicts_trees(self) -> bool:
        """False for a model that was trained on tags only."""
        return bool(self.labels["deprel"])

    @property
    def is_graph_based(self) -> bool:
        return self.predicts_trees and self.settings.parser == "graph"

    @property
    def device(self) -> torch.device:
        return self.heads.root.device

    @property
    def input_columns(self) -> list[str]:
        """The columns that the model reads in addition to FORM."""
        return ["upos"] if self.settings.upos_input == "gold" else []

    def tokenize_words(self, forms: Sequence[str], language: str | None = None) -> Subwords:
        return self.encoder.splitter.split_words(forms, self.vectors, language)

    def collate_sentences(
        self, sentences: Sequence[Subwords], tag_ids: NDArray[np.int64] | None = None
    ) -> ParserBatch:
        """Return a host batch. `tag_ids` (words,) is used only with `model.upos_input=gold`."""
        encoder_batch = self.encoder.collate_sentences(sentences, self.settings.sentence_embedding)
        word_counts = np.array([len(sentence.word_starts) for sentence in sentences])
        node_mask = np.arange(1 + word_counts.max()) <= word_counts[:, None]
        sentence_indices, word_indices = map(torch.from_numpy, node_mask[:, 1:].nonzero())
        vectors = tags = None
        if self.vectors:
            rows = np.concatenate([sentence.vector_rows for sentence in sentences])
            cls_count = len(encoder_batch.output_indices) - len(rows)
            vectors = torch.from_numpy(self.vectors.table[np.pad(rows, (0, cls_count))])
        if self.input_columns and tag_ids is not None:
            tags = torch.from_numpy(tag_ids)
        mask = torch.from_numpy(node_mask)
        return ParserBatch(encoder_batch, mask, sentence_indices, word_indices, vectors, tags)

    def forward(
        self, batch: ParserBatch, tag_columns: Container[str] = TAG_COLUMNS
    ) -> ParserOutput:
        layers = self.encoder(batch.encoder_batch)
        if batch.static_vectors is not None:
            gain = (REFERENCE_VECTOR_DIMENSION / batch.static_vectors.shape[1]) ** 0.5
            layers = layers + gain * batch.static_vectors.float() @ self.heads.from_vectors
        return self.heads(layers, batch, self.encoder.precision, tag_columns)

    def score_relations(self, output: ParserOutput, heads: Tensor) -> Tensor:
        """Return (words, relations) logits for the arc from each word to its entry in `heads`."""
        features = output.head_features[output.sentence_indices, heads]
        return self.heads.relations(output.dependent_features, features, self.encoder.precision)

    def set_dropout(self, settings: DropoutSettings) -> None:
        self.encoder.set_dropout(settings.encoder, settings.input_mask)
        self.heads.layer_dropout.p = settings.layer_output
        for module in self.heads.modules():
            if isinstance(module, SentenceDropout):
                module.p = settings.parser
            elif isinstance(module, LayerAttention):
                module.dropout = settings.layer

    def extend_labels(self, labels: Labels, vectors: WordVectors | None) -> ParserModel:
        """Return a model with this one's weights and `labels`, which must extend `self.labels`."""
        extended = ParserModel(self.encoder, self.settings, labels, vectors)
        extended.inventories = self.inventories
        weights = extended.heads.state_dict()
        skipped_keys = (
            set() if vectors and vectors.has_same_table(self.vectors) else {"from_vectors"}
        )
        skipped_keys |= set() if extended.predicts_trees else {"relations.weight"}
        for key, trained_weights in self.heads.state_dict().items():
            if key not in skipped_keys:
                weights[key][: len(trained_weights)] = trained_weights
        return extended
