"""What corrected sentences add to a parser, by their number and by how they are chosen.

Gold trees of the odd-numbered test sentences stand in for corrections, and `udgraft refine`'s
training is scored on a sample of the even-numbered ones. With --tune it is scored on other
odd-numbered ones. Results accumulate in OUT, and the same command skips those that exist.
`refine` draws its batches at random; `chosen` is the active-learning alternative.

    python benchmarks/refinement.py MODEL DATA OUT [--sizes 250,1000,4000] [--draws 3]
"""

import heapq
import json
import math
import random
import tempfile
import time
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path
from statistics import mean

import click

import udgraft
from udgraft.data.pipeline_data import PipelineTrainingData
from udgraft.io.files import read_json, write_json
from udgraft.parser.serialization import load_model
from udgraft.report.tables import print_table
from udgraft.runs.loader import load_recipe
from udgraft.runs.recipe import Recipe
from udgraft.text.corpora import find_raw_text
from udgraft.training.fine_tuning import FineTuner
from udgraft.treebank.annotation import DOUBTFUL, get_confidence, mark_synthetic
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.sentence import has_letters, normalize_form, strip_subtype
from udgraft.workflows.segmenter_refinement import refine_pipeline

DIRECTORY = click.Path(file_okay=False, path_type=Path)
POOL_WORDS = 6000
# Each corrected occurrence of a form multiplies the value of a further one by this.
REPETITION_DISCOUNT = 0.5
# Added to a sentence's length, so that very short ones, which have little syntax, rank lower.
SENTENCE_OVERHEAD_WORDS = 4
COLUMNS = ("words", "LAS", "LAS from text", "doubtful %", "doubtful error %", "CPU seconds")


@click.command(help=__doc__)
@click.argument("model", type=DIRECTORY)
@click.argument("data", type=DIRECTORY)
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--langs", default="am,bm,fo,kmr,mt,quc,tt,wo")
@click.option("--sizes", default="250,1000,4000", help="Corrected words.")
@click.option("--strategies", default="random,chosen")
@click.option("--draws", default=3)
@click.option("--test-words", default=1200)
@click.option("--text/--no-text", default=True, help="Also train the segmenter, and parse text.")
@click.option("--tune", is_flag=True)
@click.option("--set", "overrides", multiple=True)
def run_benchmark(
    model, data, out, langs, sizes, strategies, draws, test_words, text, tune, overrides
):
    results, catalogue = read_json(out) if out.exists() else {}, Catalogue(data / "ud")
    parser = load_model(model)
    trials = [*product(map(int, sizes.split(",")), strategies.split(","), range(draws))]
    for language in map(catalogue.resolve_language, langs.split(",")):
        tuner = FineTuner(parser, load_recipe("refine", overrides), language.code)
        pool, test = split_test_set(catalogue.get_treebanks(language), test_words, tune)
        keys = {trial: json.dumps([language.code, *trial]) for trial in [(0, "", 0), *trials]}
        pending = [trial for trial, key in keys.items() if key not in results]
        is_chosen = any(strategy == "chosen" for _, strategy, _ in pending)
        parsed_pool = tuner.parse_words(parser, pool) if is_chosen else []
        raw, held_out = find_raw_text(data, language), catalogue.get_held_out_files(language)
        segmenter_data = text and PipelineTrainingData(Recipe(), language.code, [], [raw], held_out)
        with tuner.cache_sentences(test if pending else []):
            for size, strategy, draw in pending:
                corrected = draw_corrections(pool, parsed_pool, size, strategy, draw)
                results[keys[size, strategy, draw]] = run_trial(
                    tuner, corrected, test, segmenter_data
                )
                write_json(out, results)
        tuner.restore_model()
    print_results(results)


def split_test_set(treebanks, test_words, tune):
    """Return the sentences to draw corrections from, and those to score on."""
    sentences = [s for treebank in treebanks for path in treebank.test for s in udgraft.read(path)]
    odd, even = sentences[0::2], sentences[1::2]
    for half in (odd, even):
        random.Random(0).shuffle(half)
    test = take_words(odd if tune else even, test_words)
    return take_words(odd[len(test) if tune else 0 :], POOL_WORDS), test


def draw_corrections(pool, parsed_pool, size, strategy, draw):
    """Return `size` words of `pool`. A draw chooses from a random three quarters of it."""
    indices = random.Random(draw).sample(range(len(pool)), len(pool))
    if strategy == "chosen":
        gold_by_identity = {id(parsed_pool[index]): pool[index] for index in indices}
        candidates = [parsed_pool[index] for index in indices[: 3 * len(pool) // 4]]
        return take_words((gold_by_identity[id(s)] for s in rank_sentences(candidates)), size)
    return take_words((pool[index] for index in indices), size)


def rank_sentences(pool):
    """Yield `pool` by value for each word to correct, given the earlier yields.

    A word is valuable if the parser is unsure of it, and its form is frequent and rarely corrected.
    """
    frequencies = Counter(normalize_form(form) for sentence in pool for form in sentence.forms)
    counts = Counter()

    def compute_priority(index):
        words = pool[index].words
        uncertainties = {normalize_form(word.form): 1 - get_confidence(word) for word in words}
        value = sum(
            uncertainty * math.log1p(frequencies[form]) * REPETITION_DISCOUNT ** counts[form]
            for form, uncertainty in uncertainties.items()
            if has_letters(form)
        )
        return -value / (len(words) + SENTENCE_OVERHEAD_WORDS)

    # Values only fall, so an entry that stays first when recomputed is the best (Minoux 1978).
    heap = sorted((compute_priority(index), index) for index in range(len(pool)))
    while heap:
        index = heapq.heappop(heap)[1]
        entry = compute_priority(index), index
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            counts.update(map(normalize_form, pool[index].forms))
            yield pool[index]


def take_words(sentences, word_count):
    """Return the shortest prefix of `sentences` that has `word_count` words, or all of them."""
    prefix, iterator = [], iter(sentences)
    while word_count > 0 and (sentence := next(iterator, None)):
        prefix.append(sentence)
        word_count -= len(sentence.words)
    return prefix


def run_trial(tuner, corrected, test, segmenter_data):
    """Return the values of `COLUMNS` for a parser that trains on `corrected`, if there are any."""
    result, start_time = {"words": sum(len(s.words) for s in corrected)}, time.process_time()
    with tempfile.TemporaryDirectory() as name:
        model = tuner.train_model(corrected, Path(name))[0] if corrected else tuner.restore_model()
        result["CPU seconds"] = time.process_time() - start_time
        if segmenter_data and corrected:
            pipeline = refine_pipeline(segmenter_data, corrected, Path(name))
            words = [pipeline.tokenize_line(sentence.get_comment("text")) for sentence in test]
            scores = udgraft.score(test, tuner.parse_words(model, words))
            result["LAS from text"] = scores["LAS"].f1
    parsed = tuner.parse_words(model, test)
    return result | {"LAS": udgraft.score(test, parsed)["LAS"].f1} | measure_doubtful(test, parsed)


def measure_doubtful(gold, parsed):
    """Return the percentage of words that are marked `Doubtful`, and of those that are wrong."""
    errors, word_count = [], 0
    for expected, sentence in zip(gold, parsed, strict=True):
        mark_synthetic(sentence, "refine", [*map(get_confidence, sentence.words)])
        for pair in zip(expected.words, sentence.words, strict=True):
            word_count += 1
            if pair[1].get_misc(DOUBTFUL):
                errors.append(len({(word.head, strip_subtype(word.deprel)) for word in pair}) > 1)
    return {
        "doubtful %": 100 * len(errors) / word_count,
        "doubtful error %": 100 * mean(errors or [0]),
    }


def print_results(results):
    """Print the mean over draws for each language, and then the mean over those languages."""
    groups = defaultdict(lambda: defaultdict(list))
    for key, result in results.items():
        code, size, strategy, _ = json.loads(key)
        groups[size, strategy][code].append(result)
    rows = []
    for (size, strategy), draws_by_code in sorted(groups.items()):
        means = {code: average_results(draws) for code, draws in draws_by_code.items()}
        for code, result in (means | {"mean": average_results([*means.values()])}).items():
            draw_count = len(draws_by_code.get(code, ())) or None
            rows.append([code, size, strategy, draw_count, *map(result.get, COLUMNS)])
    print_table(["Language", "Size", "Sentences", "Draws", *COLUMNS], rows)


def average_results(results):
    shared = (column for column in COLUMNS if all(column in result for result in results))
    return {column: mean(float(result[column]) for result in results) for column in shared}


if __name__ == "__main__":
    run_benchmark()
