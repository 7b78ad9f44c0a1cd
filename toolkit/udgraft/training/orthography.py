"""The orthography profiles that a trained model stores for its languages."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from udgraft.data.sources import TreebankFiles
from udgraft.io.files import path_exists
from udgraft.text.orthography import load_orthography
from udgraft.text.orthography_training import train_orthography, update_orthography
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.sentence import Sentence, reconstruct_text

MAX_TREEBANK_SENTENCES = 1000


def add_orthographies(
    pipeline: Pipeline, treebanks: Sequence[TreebankFiles], profile_paths: Mapping[str, Path]
) -> Pipeline:
    """Return `pipeline` with a profile for each language of `treebanks`.

    A profile starts as the file in `profile_paths`, as `pipeline`'s, or from the treebanks' text.
    Gold tokens then correct it. The languages of synthetic treebanks become target languages.
    """
    groups: dict[str, list[TreebankFiles]] = defaultdict(list)
    for treebank in treebanks:
        groups[treebank.text_language].append(treebank)
    profiles = dict(pipeline.orthographies)
    for code, group in groups.items():
        if not code and len(groups) > 1:  # Files of unknown languages may be in several.
            continue
        gold = [s for treebank in group if not treebank.is_synthetic for s in _read_start(treebank)]
        if (path := profile_paths.get(code)) and path_exists(path):
            profiles[code] = load_orthography(path)
        elif code not in profiles:
            synthetic = [s for each in group if each.is_synthetic for s in _read_start(each)]
            profiles[code] = train_orthography(map(reconstruct_text, gold + synthetic), synthetic)
        profiles[code] = update_orthography(profiles[code], gold)
    if len(groups) == 1 and (code := next(iter(groups))):
        # A monolingual model may parse another language, whose words these clitics would split.
        profiles[""] = profiles[code].model_copy(update={"proclitics": (), "enclitics": ()})
    targets = {each.text_language for each in treebanks if each.is_synthetic} - {""}
    return replace(
        pipeline,
        orthographies=profiles,
        target_languages=sorted({*pipeline.target_languages, *targets}),
    )


def _read_start(treebank: TreebankFiles) -> list[Sentence]:
    count = min(MAX_TREEBANK_SENTENCES, treebank.max_sentences or MAX_TREEBANK_SENTENCES)
    return [*islice(chain.from_iterable(map(read_conllu, treebank.paths)), count)]
