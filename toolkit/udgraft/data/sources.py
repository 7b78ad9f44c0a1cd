"""Selection of the treebank files that a parser trains and is evaluated on."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from udgraft.data.isolation import ZeroShotPolicy
from udgraft.errors import InputError
from udgraft.io.files import strip_compression_suffix
from udgraft.io.logging import log_warning, logger
from udgraft.runs.recipe import DataSettings, MorphSettings, resolve_limit
from udgraft.treebank.annotation import CONFIDENCE
from udgraft.treebank.catalogue import Catalogue, Treebank, get_language_code, read_licence
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.files import is_file_without_text, list_conllu_files
from udgraft.treebank.languages import UD_FILE_NAME, Language, resolve_language
from udgraft.treebank.morphing import MORPH_METHOD
from udgraft.treebank.typology import URIEL_INSTALL_COMMAND, has_uriel, load_typology

NO_MORPHING = MorphSettings()
# Beyond this distance, two languages are unrelated and differ in most word order features.
MAX_NEIGHBOUR_DISTANCE = 0.65


@dataclass(frozen=True)
class TreebankFiles:
    """The files of one treebank split, and the limits on their use in training."""

    name: str
    paths: tuple[Path, ...]
    licence: str
    max_words: int | None = None  # The size of a seeded sample.
    language: str = ""
    is_synthetic: bool = False
    min_confidence: float = 0  # Arcs with a lower `Confidence` count as missing.
    max_sentences: int | None = None  # The length of the prefix that is used.
    morph: MorphSettings = NO_MORPHING

    @property
    def text_language(self) -> str:
        """The language code, or for a synthetic treebank `<code>.conllu` its file name's."""
        return self.paths[0].name.partition(".")[0] if self.is_synthetic else self.language


@dataclass(frozen=True)
class Sources:
    train: list[TreebankFiles]
    dev: list[TreebankFiles]


def select_file_sources(
    train: Sequence[Path],
    dev: Sequence[Path],
    morph: MorphSettings = NO_MORPHING,
    withhold: Sequence[str] = (),
) -> Sources:
    """Return each file as a separate treebank, used in full.

    Raise `InputError` if a file has no text or has gold trees of a language in `withhold`.
    """
    codes = {path: _detect_language_code(path) for path in [*train, *dev]}
    languages = [resolve_language(code) for code in codes.values() if code.isalnum()]
    policy = ZeroShotPolicy.from_labels(withhold, targets=languages)
    for path in codes:
        # Morphs are marked as synthetic, but their trees are gold.
        methods = (sentence.get_comment("synthetic") for sentence in read_conllu(path))
        if policy.codes and any(method in (None, MORPH_METHOD) for method in methods):
            policy.check_file(path)
        if is_file_without_text(path):
            raise InputError("has no text: the FORM of most words is _", path)
    if policy.codes:
        withheld = ", ".join(sorted(policy.codes))
        log_warning(f"data.withhold ({withheld}) matches the name of no gold --train or --dev file")

    def describe_file(path: Path) -> TreebankFiles:
        return TreebankFiles(path.name, (path,), read_licence(path), language=codes[path])

    return Sources(
        [replace(describe_file(path), morph=morph) for path in train], [*map(describe_file, dev)]
    )


def select_catalogue_sources(
    catalogue: Catalogue,
    settings: DataSettings,
    targets: Sequence[Language] = (),
    morph: MorphSettings = NO_MORPHING,
) -> Sources:
    """Return the treebanks in `settings`, of `targets` and of their neighbours.

    Treebanks of withheld languages and treebanks without text are excluded. `morph` is
    language-specific, so it applies only to the treebanks of `targets`.
    """
    policy = ZeroShotPolicy.from_labels(settings.withhold, catalogue, targets)
    if settings.dev_fallback and settings.treebanks != "all":
        # A target's dev set stays held out.
        codes = {target.treebank_code for target in targets}
        treebanks = filter(None, map(catalogue.find_treebank, settings.treebanks))
        catalogue = catalogue.promote_dev_sets(
            t.name for t in treebanks if t.language.treebank_code not in codes
        )
    candidates = [
        t for t in catalogue.treebanks if t.train and t.language.treebank_code not in policy.codes
    ]
    if not candidates:
        message = "no treebank to train on: expected UD_<Language>-<Name>/*-ud-train.conllu"
        command = f"udgraft fetch --only ud --data {shlex.quote(str(catalogue.directory.parent))}"
        hint = "" if catalogue.treebanks else f"; run `{command}`"
        raise InputError(f"{message} of a language that is not withheld{hint}", catalogue.directory)
    names = settings.treebanks
    requested = candidates if names == "all" else _select_by_name(catalogue, candidates, names)
    of_targets = [treebank for target in targets for treebank in catalogue.get_treebanks(target)]
    neighbours = _select_neighbours(candidates, requested, targets, settings.neighbours)

    sources = Sources([], [])
    for treebank in candidates:
        is_target = treebank in of_targets
        is_weighted = is_target or treebank in neighbours
        if not (is_weighted or treebank in requested):
            continue
        if not treebank.has_training_text:
            log_warning(f"{treebank.name} is skipped: the FORM of most words is _")
            continue
        max_words = resolve_limit(settings.words_per_treebank)
        if is_target and catalogue.get_resource_level(treebank.language) == "few-shot":
            max_words = None
        elif max_words and is_weighted:
            max_words = math.ceil(max_words * settings.neighbour_weight)
        train = _describe_split(treebank, treebank.train, max_words)
        sources.train.append(replace(train, morph=morph) if is_target else train)
        if treebank.dev:
            max_dev_words = resolve_limit(settings.dev_words_per_treebank)
            sources.dev.append(_describe_split(treebank, treebank.dev, max_dev_words))
    if names and not sources.train:
        message = f"no treebank of data.treebanks = {names!r} has a training set with text"
        raise InputError(f"{message}; fetch another UD release, or change it", catalogue.directory)
    return sources


def list_synthetic_files(directory: Path) -> list[Path]:
    """Return the CoNLL-U files in `directory`; raise `InputError` for a gold or held-out file."""
    paths = list_conllu_files(directory)
    for path in paths:
        match = UD_FILE_NAME.fullmatch(strip_compression_suffix(path))
        if match and (split := match["split"].lower()) != "train":
            raise InputError(f"is a UD {split} set; remove it from the --synthetic directory", path)
        sentences = read_conllu(path)
        if not any(s.is_synthetic or s.words[0].get_misc(CONFIDENCE) for s in sentences):
            message = f"is not synthetic: no sentence has '# synthetic = ...' or {CONFIDENCE}"
            raise InputError(f"{message}; pass gold files with --train, not --synthetic", path)
    return paths


def create_synthetic_sources(
    paths: Sequence[Path], settings: DataSettings, max_sentences: int | None = None
) -> list[TreebankFiles]:
    """Return a synthetic treebank for each of `paths`, which need not exist yet."""
    return [
        TreebankFiles(
            f"synthetic {path.name}",
            (path,),
            licence="that of the raw text; model-labelled",
            is_synthetic=True,
            min_confidence=settings.least_confidence,
            max_sentences=max_sentences,
        )
        for path in paths
    ]


def _detect_language_code(path: Path) -> str:
    """Return the language code in the file's name, or else of its UD directory, or ""."""
    if (code := get_language_code(path)) or not path.parent.name.startswith("UD_"):
        return code
    try:
        return resolve_language(path.parent.name).code
    except InputError:
        return ""


def _describe_split(
    treebank: Treebank, paths: tuple[Path, ...], max_words: int | None
) -> TreebankFiles:
    licence = read_licence(paths[0])
    return TreebankFiles(treebank.name, paths, licence, max_words, treebank.language.code)


def find_neighbours(
    sources: Sequence[Language], targets: Sequence[Language], count: int
) -> list[list[Language]]:
    """Return the `count` nearest of the `sources` for each of the `targets`."""
    typology = load_typology([*dict.fromkeys([*sources, *targets])])
    return [
        typology.find_nearest_languages(target, sources, MAX_NEIGHBOUR_DISTANCE)[:count]
        for target in targets
    ]


def _select_neighbours(
    candidates: list[Treebank], requested: list[Treebank], targets: Sequence[Language], count: int
) -> list[Treebank]:
    """Return one treebank for each of the `count` languages nearest to each target.

    A treebank in `requested` is preferred, and then the largest.
    """
    if not (count and targets):
        return []
    if not has_uriel():
        raise InputError(
            f"data.neighbours = {count} needs URIEL's vectors (CC BY-SA 4.0): "
            f"run {URIEL_INSTALL_COMMAND} in the udgraft directory, or set data.neighbours=0"
        )
    candidates = [treebank for treebank in candidates if treebank.has_training_text]
    source_languages = [treebank.language for treebank in candidates]
    nearest_languages, neighbours = find_neighbours(source_languages, targets, count), []
    for target, nearest in zip(targets, nearest_languages, strict=True):
        names = ", ".join(language.name for language in nearest) or "none"
        logger.info("Source languages nearest to %s: %s.", target.name, names)
        for language in nearest:
            treebanks = (treebank for treebank in candidates if treebank.language == language)
            neighbours.append(
                max(treebanks, key=lambda t: (t in requested, t.training_sentence_count))
            )
    return neighbours


def _select_by_name(
    catalogue: Catalogue, candidates: list[Treebank], names: list[str]
) -> list[Treebank]:
    """Return the named treebanks. An unusable one is replaced only within its language."""
    treebank_by_name = {name: catalogue.find_treebank(name) for name in names}
    selected = [
        t for t in treebank_by_name.values() if t and t in candidates and t.has_training_text
    ]
    for name in [name for name, treebank in treebank_by_name.items() if treebank not in selected]:
        replacements = [
            treebank
            for treebank in catalogue.get_treebanks(catalogue.resolve_language(name))
            if treebank in candidates and treebank not in selected and treebank.has_training_text
        ]
        message = f"{name} in data.treebanks is absent, withheld or without training text"
        if replacements:
            selected.append(max(replacements, key=lambda t: t.training_sentence_count))
            logger.info("%s; using %s.", message, selected[-1].name)
        else:
            log_warning(f"{message}, and is skipped")
    return selected
