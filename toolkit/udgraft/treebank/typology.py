"""Typological distances between languages, from URIEL's vectors (Littell et al. 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec

import numpy as np
from iso639 import Lang, is_language
from numpy.typing import NDArray

from udgraft.treebank.languages import Language

PRIOR_FEATURE_COUNT = 20
URIEL_INSTALL_COMMAND = 'pip install ".[typology]"'


@dataclass(frozen=True)
class Typology:
    """Languages that URIEL describes, and their (languages, languages) distances in [0, 1]."""

    languages: list[Language]
    distances: NDArray[np.float64]

    def find_nearest_languages(
        self, language: Language, candidates: Sequence[Language], max_distance: float = 1
    ) -> list[Language]:
        """Return `candidates` within `max_distance`, nearest first; none if URIEL lacks it."""
        if language not in self.languages:
            return []
        distances = self.distances[self.languages.index(language)]
        order = np.argsort(distances, kind="stable")
        others = (self.languages[index] for index in order if distances[index] <= max_distance)
        return [other for other in others if other in candidates and other != language]


def has_uriel() -> bool:
    return find_spec("urielplus") is not None


def load_typology(languages: Sequence[Language]) -> Typology:
    """Return the mean of syntactic and phylogenetic distance for each pair of `languages`."""
    codes, feature_names, values = _read_vectors("features.npz")
    values = values[:, np.char.startswith(feature_names, "S_")]  # 1, 0, or -1 for unknown
    source_counts = (values >= 0).sum(axis=2)
    row_by_code = {code: row for row, code in enumerate(codes)}
    row_by_language = {}
    for language in languages:
        if rows := [row_by_code[code] for code in _list_iso_codes(language) if code in row_by_code]:
            row_by_language[language] = max(rows, key=lambda i: np.count_nonzero(source_counts[i]))
    rows = list(row_by_language.values())
    is_known = source_counts[rows] > 0  # (languages, features)
    syntax = (values[rows] == 1).sum(axis=2) / np.maximum(source_counts[rows], 1)
    is_shared = is_known[:, None] & is_known[None]
    differences = (abs(syntax[:, None] - syntax[None]) * is_shared).sum(axis=2)
    # A pair with few shared features is smoothed towards the mean difference of all pairs.
    prior = PRIOR_FEATURE_COUNT * (differences.sum() / max(is_shared.sum(), 1))
    syntactic = (differences + prior) / (is_shared.sum(axis=2) + PRIOR_FEATURE_COUNT)

    family_codes, _, families = _read_vectors("family_features.npz")
    family_row_by_code = {code: row for row, code in enumerate(family_codes)}
    lineages = families[[family_row_by_code[codes[row]] for row in rows], :, 0].astype(float)
    lineages /= np.maximum(np.linalg.norm(lineages, axis=1, keepdims=True), 1)
    phylogenetic = np.maximum(1 - lineages @ lineages.T, 0)

    # Any two languages agree on most features, so the syntactic distance is rescaled to [0, 1].
    distances = (syntactic / syntactic.max(initial=1e-9) + phylogenetic) / 2
    np.fill_diagonal(distances, 0)
    return Typology(list(row_by_language), distances)


def _read_vectors(file_name: str) -> tuple[list[str], NDArray[np.str_], NDArray[np.float32]]:
    """Return language codes, feature names, and values of shape (languages, features, sources).

    The urielplus loader is avoided: it writes to site-packages and enables pickle.
    """
    path = files("urielplus") / "database" / "original_uriel" / file_name
    with path.open("rb") as file, np.load(file) as arrays:
        return arrays["langs"].tolist(), arrays["feats"], arrays["data"]


def _list_iso_codes(language: Language) -> list[str]:
    """Return the ISO 639-3 code of `language`, and those of its members if a macrolanguage."""
    if not is_language(language.code, ("pt1", "pt3")):
        return []
    entry = Lang(language.code)
    return [entry.pt3, *(member.pt3 for member in entry.individuals())]
