"""Export of a model for sharing: the vocabulary of some languages only, in fp16, with a card."""

import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from safetensors.torch import save_file

from udgraft.distributed.process_group import SINGLE_PROCESS
from udgraft.errors import InputError
from udgraft.io.files import list_files, read_json, write_atomically, write_json
from udgraft.io.logging import log_warning, logger
from udgraft.io.outputs import guard_output
from udgraft.parser.card import CARD_FILE, CARD_METRICS, get_public_encoder_name, write_model_card
from udgraft.parser.encoder import Encoder
from udgraft.parser.encoder_loading import silence_transformers
from udgraft.parser.metadata import (
    ENCODER_DIRECTORY,
    HEADS_FILE,
    METADATA_FILE,
    SUBWORDS_FILE,
    UNKNOWN_LANGUAGE,
    describe_training_overlap,
    get_target_languages,
    get_text_language,
    load_pipeline,
    read_model_metadata,
)
from udgraft.parser.pruning import (
    SubwordSelector,
    convert_to_fp16,
    count_subwords,
    save_pruned_encoder,
)
from udgraft.parser.serialization import (
    compute_crc32,
    copy_file_permissions,
    load_model,
    read_training_subwords,
    write_training_subwords,
)
from udgraft.runs.defaults import EXPORT_SUBWORDS
from udgraft.text.corpora import list_raw_texts
from udgraft.text.filtering import LeakFilter
from udgraft.text.pipeline import Pipeline
from udgraft.text.reading import read_sentences
from udgraft.training.validation import is_scorable, score_model, validate_test_files
from udgraft.treebank.catalogue import Catalogue, get_language_code
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.languages import Language, resolve_language
from udgraft.workflows.parse import load_predictor

MAX_TEXT_SENTENCES = 50_000  # of each file


def export_model(
    model_directory: Path,
    output_directory: Path,
    *,
    subword_limit: int = EXPORT_SUBWORDS,
    language_labels: Sequence[str] = (),
    raw: Sequence[Path] = (),
    test_paths: Sequence[Path] = (),
    data_directory: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Write a copy of a model with at most `subword_limit` subwords for each language.

    `raw` and the raw text in `data_directory` help to select the subwords. The card has the copy's
    scores on `test_paths` and on the languages' test sets in `data_directory`.
    """
    metadata = read_model_metadata(model_directory)
    languages = [*dict.fromkeys(map(resolve_language, language_labels))]
    languages = languages or [*map(resolve_language, get_target_languages(metadata))]
    codes = [language.code for language in languages]
    if output_directory.resolve().is_relative_to(model_directory.resolve()):
        raise InputError("--output is the model directory, or inside it", output_directory)
    validate_test_files(test_paths)
    if overlap := describe_training_overlap(model_directory, test_paths):
        raise InputError(f"--test cannot be scored: {overlap}")
    texts: dict[str, list[Path]] = {code: [] for code in codes or [UNKNOWN_LANGUAGE]}
    if data_directory:
        for language in languages:
            texts[language.code] += list_raw_texts(data_directory, language)
        test_paths = [*test_paths, *_find_test_paths(model_directory, data_directory, languages)]
    for path in raw:  # With several languages, a file's language is unknown.
        texts.setdefault(next(iter(texts)) if len(codes) < 2 else str(path), []).append(path)

    inputs = [model_directory, *chain(*texts.values()), *test_paths]
    with guard_output(output_directory, overwrite=overwrite, inputs=inputs):
        leak_filter = LeakFilter.from_files(test_paths)
        words = {code: _count_words(paths, leak_filter) for code, paths in texts.items()}
        with write_atomically(output_directory) as directory:
            _write_model(model_directory, directory, codes, words, subword_limit)
            if test_paths:
                fields = read_json(directory / METADATA_FILE)
                fields["scores"] = _score_test_files(directory, test_paths, codes)
                write_json(directory / METADATA_FILE, fields)
            write_model_card(directory, read_model_metadata(directory))
            copy_file_permissions(directory, reference_name=CARD_FILE)


def _find_test_paths(
    model_directory: Path, data_directory: Path, languages: list[Language]
) -> list[Path]:
    catalogue, paths = Catalogue(data_directory / "ud"), list[Path]()
    for treebank in filter(is_scorable, chain(*map(catalogue.get_treebanks, languages))):
        if overlap := describe_training_overlap(model_directory, treebank.test):
            log_warning(f"{treebank.name} is not scored: {overlap}")
        else:
            paths += treebank.test
    return paths


def _count_words(paths: Sequence[Path], leak_filter: LeakFilter) -> Counter[str]:
    """Count the words of text or CoNLL-U files. Test sentences would inflate the card's scores."""
    counts: Counter[str] = Counter()
    for path in paths:
        sentences = islice(read_sentences(path, "auto", Pipeline()), MAX_TEXT_SENTENCES)
        for forms, is_leak in leak_filter.mark_leaks((s.forms for s in sentences), " ".join):
            counts.update(() if is_leak else forms)
    return counts


def _write_model(
    source: Path, directory: Path, codes: list[str], words: dict[str, Counter[str]], limit: int
) -> None:
    """Copy every file and metadata field of the model `source`, and replace its weights."""
    model, fields = load_model(source), read_json(source / METADATA_FILE)
    selector = SubwordSelector(model.encoder)
    counts = _count_known_subwords(source, model.encoder, codes, words)
    subword_ids = {*range(selector.token_count)}
    if not selector.supports_pruning:
        log_warning("all subwords are retained: only WordPiece and Unigram vocabularies are pruned")
    elif not all(counts):
        log_warning("all subwords are retained: the model records none; pass --raw or --data")
    else:
        subword_ids = set()
        for code, language_counts in zip(words, counts, strict=True):
            # Translation embeddings replace subwords, so they count for up to half of the limit.
            lexicon_size = len({*model.encoder.splitter.lexicons.get(code, {}).values()})
            subword_ids |= selector.select_ids(
                [language_counts], max(limit - lexicon_size, limit // 2)
            )
    logger.info(f"Retaining {len(subword_ids):,} of {selector.token_count:,} subwords.")

    encoder_directory = directory / ENCODER_DIRECTORY
    for path in list_files(source):
        relative_path = path.relative_to(source)
        is_replaced = relative_path.full_match(f"{ENCODER_DIRECTORY}/model*.safetensors*")
        if not is_replaced and relative_path.parts[0] not in (".git", ".cache"):
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, directory / relative_path)
    with silence_transformers():
        new_ids = save_pruned_encoder(model.encoder, subword_ids, codes, encoder_directory)
    save_file(convert_to_fp16(model.heads.state_dict()), directory / HEADS_FILE)
    recorded_ids = {
        code: [new_ids[token_id] for token_id in token_ids if token_id in new_ids]
        for code, token_ids in read_training_subwords(source).items()
    }
    for code, language_counts in zip(codes, counts, strict=False):
        recorded_ids[code] = [new_ids[i] for i in language_counts if i in new_ids]
    write_training_subwords(directory, {code: ids for code, ids in recorded_ids.items() if ids})

    for name in ("config.json", "tokenizer_config.json"):
        config = read_json(encoder_directory / name)
        path_keys = [key for key in config if key.endswith(("name_or_path", "_file"))]
        write_json(encoder_directory / name, {k: config[k] for k in config if k not in path_keys})
    settings = fields["settings"]
    settings["encoder"] = get_public_encoder_name(model.settings.encoder)
    if "auto_encoders" in settings:
        settings["auto_encoders"] = [*map(get_public_encoder_name, settings["auto_encoders"])]
    weights = (p.relative_to(directory).as_posix() for p in encoder_directory.glob("*.safetensors"))
    names = {*fields.get("checksums", ()), *weights, HEADS_FILE, SUBWORDS_FILE}
    fields["checksums"] = {
        name: compute_crc32(directory / name)
        for name in sorted(names)
        if (directory / name).exists()
    }
    write_json(directory / METADATA_FILE, fields | {"exported_languages": codes})


def _count_known_subwords(
    model_directory: Path, encoder: Encoder, codes: list[str], words: dict[str, Counter[str]]
) -> list[Counter[int]]:
    """Return token ID counts for each key of `words`, from it and from what the model stores."""
    recorded_ids, pipeline = read_training_subwords(model_directory), load_pipeline(model_directory)
    trained_codes = {*map(get_text_language, read_model_metadata(model_directory).sources)}
    has_unassigned_text = any(key not in codes and words[key] for key in words)
    results = []
    for code, word_counts in words.items():
        lexicon = [key for key in encoder.splitter.lexicons.get(code, ()) if key[0] != " "]
        is_pipeline_language = pipeline.segmenter.language in (code, "")
        word_counts = word_counts + Counter(pipeline.word_counts if is_pipeline_language else {})
        counts = count_subwords(encoder, word_counts + Counter(lexicon))
        # A training file with no language in its name, such as corrections, may be in any of them.
        counts.update(chain(recorded_ids.get(code, ()), recorded_ids.get(UNKNOWN_LANGUAGE, ())))
        if not counts and has_unassigned_text:
            counts = count_subwords(encoder, sum(words.values(), Counter()))
        if not counts and code in codes and not trained_codes & {code, ""}:
            name = resolve_language(code).name
            message = f"--langs: the model has no text of {name}; pass some with --raw or --data"
            raise InputError(message, model_directory)
        results.append(counts)
    return results


def _score_test_files(
    model_directory: Path, paths: Sequence[Path], codes: list[str]
) -> dict[str, dict[str, float]]:
    model, results = load_predictor(model_directory, SINGLE_PROCESS).model, {}
    pipeline = load_pipeline(model_directory)
    for path in paths:
        logger.info("Scoring %s.", path.name)
        code = get_language_code(path) or (codes[0] if len(codes) == 1 else None)
        scores = score_model(model, path, SINGLE_PROCESS, pipeline, code)
        is_synthetic = any(
            s.is_synthetic or s.get_comment("annotation") == "model-labelled"
            for s in read_conllu(path)
        )
        name = f"{path.name} (model-labelled)" if is_synthetic else path.name
        results[name] = {key: scores[key].f1 for key in CARD_METRICS if key in scores}
    return results
