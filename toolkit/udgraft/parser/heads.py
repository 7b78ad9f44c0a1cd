"""The modules above the encoder: layer attention, taggers, and biaffine scorers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from udgraft.parser.precision import apply_with_row_padding
from udgraft.runs.recipe import ModelSettings

AUXILIARY_FEATURE_SIZE = 96
SUPER_TOKEN_SPANS = (2, 3, 4, 5)
# For vectors up to this size, one product of all outer products is faster than one for each arc.
MAX_OUTER_PRODUCT_SIZE = 50


class LayerAttention(nn.Module):
    """One task's trainable weighted sum of the encoder's layers (Kondratyuk and Straka 2019)."""

    def __init__(self, layer_count: int):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(layer_count))
        self.scale = nn.Parameter(torch.ones(1))
        self.dropout = 0.0

    def forward(self, layers: Tensor) -> Tensor:
        """Reduce (layers, words, hidden size) to (words, hidden size)."""
        logits: Tensor = self.logits
        if self.training and self.dropout:
            logits = logits.masked_fill(torch.rand_like(logits) < self.dropout, -1e20)
        weights = self.scale * logits.softmax(0)
        return (weights[None] @ layers.flatten(1)).view(layers.shape[1:])


class Tagger(nn.Module):
    """A classifier over labels sorted by frequency, with a low-rank projection for rare labels.

    All of UD has tens of thousands of lemma scripts, nearly all of them rare.
    """

    COMMON_LABEL_COUNT = 1024
    RARE_PROJECTION_SIZE = 96

    def __init__(self, layer_count: int, hidden_size: int, label_count: int):
        super().__init__()
        self.attention = LayerAttention(layer_count)
        self.common = nn.Linear(hidden_size, min(label_count, self.COMMON_LABEL_COUNT))
        self.rare = None
        if label_count > self.COMMON_LABEL_COUNT:
            self.rare = nn.Sequential(
                nn.Linear(hidden_size, self.RARE_PROJECTION_SIZE, bias=False),
                nn.Linear(self.RARE_PROJECTION_SIZE, label_count - self.COMMON_LABEL_COUNT),
            )

    def forward(self, layers: Tensor, precision: torch.dtype) -> Tensor:
        """Return (words, labels) logits for (layers, words, hidden size) `layers`."""
        return apply_with_row_padding(self._compute_logits, precision, self.attention(layers))

    def _compute_logits(self, words: Tensor) -> Tensor:
        logits = self.common(words)
        return logits if self.rare is None else torch.cat([logits, self.rare(words)], dim=1)


class AuxiliaryFeatures(nn.Module):
    """Optional UPOS, sentence and super-token embeddings for each word (Sriwirote et al.)."""

    def __init__(self, hidden_size: int, tag_count: int, settings: ModelSettings):
        super().__init__()
        size = AUXILIARY_FEATURE_SIZE
        self.tags = nn.Embedding(tag_count, size) if settings.upos_input != "none" else None
        self.sentence = nn.Linear(hidden_size, size) if settings.sentence_embedding else None
        word_size = hidden_size + size * (self.tags is not None)
        spans = SUPER_TOKEN_SPANS if settings.super_tokens else ()
        self.super_tokens = nn.ModuleList(nn.Linear(span * word_size, size) for span in spans)
        self.output_size = word_size + size * (settings.sentence_embedding + len(spans))

    def forward(
        self, words: Tensor, tags: Tensor | None, cls_embeddings: Tensor, sentence_indices: Tensor
    ) -> Tensor:
        """Extend (words, hidden size) `words` to (words, `output_size`)."""
        if self.tags is not None:
            words = torch.cat([words, self.tags(tags)], dim=1)
        features = [words]
        if self.sentence is not None:
            features.append(functional.elu(self.sentence(cls_embeddings))[sentence_indices])
        for span, convolution in zip(SUPER_TOKEN_SPANS, self.super_tokens, strict=False):
            offsets = range(-(span // 2), span - span // 2)
            context = [_shift_words(words, sentence_indices, offset) for offset in offsets]
            features.append(functional.elu(convolution(torch.cat(context, dim=1))))
        return torch.cat(features, dim=1) if len(features) > 1 else words


class SentenceDropout(nn.Dropout):
    """Dropout on (sentences, words, features) with one mask for all words of a sentence."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        return input * super().forward(torch.ones_like(input[:, :1]))


class HeadDependentProjection(nn.Module):
    """Projects each word to a dependent vector and a head vector, both ending in a bias of 1."""

    def __init__(self, input_size: int, output_size: int):
        super().__init__()
        self.projection = nn.Linear(input_size, 2 * output_size)
        self.dropout = SentenceDropout(0.0)

    def forward(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return dependents and heads for (sentences, 1 + words, size). Heads include the root."""
        dependents, heads = self.dropout(functional.elu(self.projection(nodes))).chunk(2, dim=-1)
        return _append_bias(dependents[:, 1:]), _append_bias(heads)


class DistanceBias(nn.Module):
    """A trainable score for the signed distance from a dependent to its head."""

    MAX_DISTANCE = 16
    # Adam moves a weight by about the learning rate per step: too slow for an unscaled bias.
    GAIN = 10.0

    def __init__(self) -> None:
        super().__init__()
        distances = torch.arange(-self.MAX_DISTANCE, self.MAX_DISTANCE + 1).abs().clamp(min=1)
        self.weight = nn.Parameter(-distances.log() / self.GAIN)

    def forward(self, word_count: int) -> Tensor:
        """Return (words, 1 + words) scores. The root uses the entry for distance 0."""
        positions = torch.arange(word_count + 1, device=self.weight.device)
        offsets = (positions - positions[1:, None]).clamp(-self.MAX_DISTANCE, self.MAX_DISTANCE)
        offsets[:, 0].zero_()
        scores = functional.embedding(offsets + self.MAX_DISTANCE, self.weight[:, None])
        return self.GAIN * scores[..., 0]


class Biaffine(nn.Module):
    """A biaffine scorer of word pairs (Dozat and Manning 2017)."""

    def __init__(self, input_size: int, hidden_size: int):
        super().__init__()
        self.roles = HeadDependentProjection(input_size, hidden_size)
        self.weight = nn.Parameter(torch.zeros(hidden_size + 1, hidden_size + 1))

    def score_pairs(self, nodes: Tensor) -> Tensor:
        """Return (sentences, words, 1 + words) scores for (sentences, 1 + words, size) `nodes`."""
        dependents, heads = self.roles(nodes)
        return dependents @ self.weight @ heads.transpose(1, 2)


class LinearizationDistanceScorer(nn.Module):
    """Stanza's likelihood terms for the order and the distance of two words (Qi et al. 2018)."""

    def __init__(self, input_size: int, hidden_size: int):
        super().__init__()
        self.order = Biaffine(input_size, hidden_size)
        self.distance = Biaffine(input_size, hidden_size)

    def forward(self, nodes: Tensor) -> Tensor:
        """Return (sentences, words, 1 + words) log-likelihoods, up to a constant."""
        positions = torch.arange(nodes.shape[1], device=nodes.device)
        offsets = positions - positions[1:, None]
        residuals = offsets.abs() - 1 - functional.softplus(self.distance.score_pairs(nodes))
        order_scores = functional.logsigmoid(offsets.sign() * self.order.score_pairs(nodes))
        return order_scores - torch.log1p(residuals**2 / 2)


class ArcScorer(Biaffine):
    def __init__(self, input_size: int, hidden_size: int, distance_bias: bool):
        super().__init__(input_size, hidden_size)
        self.distance = DistanceBias() if distance_bias else None

    def forward(self, nodes: Tensor, node_mask: Tensor, linearization: Tensor | None) -> Tensor:
        """Return log P(head | dependent) as (sentences, words, 1 + words), the root in column 0."""
        scores = self.score_pairs(nodes)
        word_count = scores.shape[1]
        if self.distance is not None:
            scores = scores + self.distance(word_count)
        if linearization is not None:  # These terms are trained on the gold arcs only.
            scores = scores + linearization.detach()
        is_self_loop = torch.eye(word_count + 1, dtype=torch.bool, device=nodes.device)[1:]
        return scores.masked_fill(is_self_loop | ~node_mask[:, None], -torch.inf).log_softmax(-1)


class RelationScorer(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, label_count: int):
        super().__init__()
        self.roles = HeadDependentProjection(input_size, hidden_size)
        self.weight = nn.Parameter(torch.zeros(label_count, hidden_size + 1, hidden_size + 1))

    def forward(self, dependents: Tensor, heads: Tensor, precision: torch.dtype) -> Tensor:
        """Return (arcs, labels) logits for (arcs, hidden size + 1) `dependents` and `heads`."""
        return apply_with_row_padding(self._compute_logits, precision, dependents, heads)

    def _compute_logits(self, dependents: Tensor, heads: Tensor) -> Tensor:
        if heads.shape[1] <= MAX_OUTER_PRODUCT_SIZE and not self.training:
            products = dependents[:, :, None] * heads[:, None]
            return functional.linear(products.flatten(1), self.weight.flatten(1))
        per_label = functional.linear(heads, self.weight.flatten(0, 1))
        return (per_label.unflatten(1, self.weight.shape[:2]) @ dependents[..., None])[..., 0]


def _append_bias(vectors: Tensor) -> Tensor:
    return functional.pad(vectors, (0, 1), value=1.0)


def _shift_words(words: Tensor, sentence_indices: Tensor, offset: int) -> Tensor:
    """Return each word's neighbour at `offset`, or zeros if that is outside its sentence."""
    indices = torch.arange(offset, offset + len(words), device=words.device)
    clamped = indices.clamp(0, len(words) - 1)
    is_valid = (indices == clamped) & (sentence_indices[clamped] == sentence_indices)
    return words[clamped] * is_valid[:, None]
