"""UD's constraints in a model's parses, and the predictor's use of the device."""

from collections import Counter
from operator import length_hint

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support import run_udgraft
from udgraft.augment.methods import generate_trees
from udgraft.augment.selection import StoredTranslation
from udgraft.data.directory import SAMPLE_DATA
from udgraft.parser.batching import select_batch_size
from udgraft.parser.metadata import read_model_metadata
from udgraft.parser.model import ParserModel
from udgraft.parser.predictor import Predictor
from udgraft.parser.serialization import load_model
from udgraft.runs.recipe import PipelineSettings, Recipe
from udgraft.text.pipeline import Pipeline
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.guidelines import GuidelineChecker
from udgraft.treebank.sentence import Sentence
from udgraft.workflows.parse import configure_pipeline

FRENCH = SAMPLE_DATA / "ud/UD_French-Sample/fr_sample-ud-train.conllu"
SENTENCES = [*read_conllu(FRENCH)]


@pytest.fixture(scope="module")
def create_predictor(tiny_model):
    trained = load_model(tiny_model)

    def create_random_predictor(labels={}, **settings):  # noqa: B006
        torch.manual_seed(0)
        settings = trained.settings.model_copy(update=settings)
        model = ParserModel(trained.encoder, settings, trained.labels | labels)
        for parameter in model.heads.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        return Predictor(model)

    return create_random_predictor


def list_violations(sentences):
    return [p.cause for s in sentences for p in GuidelineChecker().find_problems(s)]


@pytest.mark.parametrize(
    "settings",
    [{"decoder": "mst"}, {"decoder": "eisner"}, {"parser": "arc-eager"}, {"labels": {"upos": []}}],
)
def test_constrained_parses_obey_the_guidelines(create_predictor, settings):
    assert list_violations(create_predictor(**settings).parse(SENTENCES))
    parsed = [*create_predictor(ud_constraints=True, **settings).parse(SENTENCES, confidence=True)]
    assert not list_violations(parsed)
    assert len({word.deprel for sentence in parsed for word in sentence.words}) > 5


@pytest.mark.parametrize(
    "labels", [{"deprel": ["root", "subj", "comp:obj", "conj", "det"]}, {"upos": ["N", "V", "X"]}]
)
def test_constraints_do_not_apply_to_other_label_sets(create_predictor, labels):
    constrained, free = (create_predictor(labels, ud_constraints=value) for value in (True, False))
    assert [*constrained.parse(SENTENCES)] == [*free.parse(SENTENCES)]


@pytest.mark.parametrize(("upos_input", "source"), [("gold", "model"), ("none", "input")])
def test_constraints_keep_given_tags(create_predictor, upos_input, source):
    predictor = create_predictor(ud_constraints=True, upos_input=upos_input)
    pipeline = configure_pipeline(Pipeline(PipelineSettings(upos=source)), predictor, None)
    parsed = [*pipeline.annotate_sentences(SENTENCES, predictor.parse)]
    assert not list_violations(parsed)
    for sentence, gold in zip(parsed, SENTENCES, strict=True):
        assert [word.upos for word in sentence.words] == [word.upos for word in gold.words]


class OperationCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        # Reading a tensor's length or attributes runs nothing on its device.
        if function.__name__ not in ("__len__", "__get__"):
            self.counts[function.__name__] += 1
        return function(*arguments, **options or {})


def generate_translated_trees(predictor, sentences):
    translations = {
        sentence.get_comment("sent_id"): [StoredTranslation("fr", sentence.forms[::-1], [], [])]
        for sentence in sentences
    }
    recipe = Recipe(model=predictor.model.settings)
    return generate_trees([*map(Sentence.copy, sentences)], predictor, None, recipe, translations)


@pytest.mark.parametrize(
    ("function", "copy_count"),
    [
        (lambda predictor, sentences: [*predictor.parse(sentences, confidence=True)], 2),
        # Two for each side's parse, one for the similarities, and one for the new arcs' relations.
        (generate_translated_trees, 6),
    ],
)
def test_tensor_operations_and_host_copies_are_per_batch(
    create_predictor, monkeypatch, function, copy_count
):
    # The GPU's implementation, since the CPU's reads the logits as an array.
    monkeypatch.setattr(
        "udgraft.parser.predictor.select_top_indices", lambda x, k: x.topk(k).indices.float()
    )
    predictor, counts = create_predictor(ud_constraints=True), []
    short = [sentence for sentence in SENTENCES if len("".join(sentence.forms)) < 45]
    for sentences in (short[:2], short[:12]):
        with OperationCounter() as counter:
            assert len(function(predictor, sentences)) in (2, 12)
        counts.append(counter.counts)
    assert counts[0] == counts[1]
    reads = ("numpy", "tolist", "item", "cpu", "__array__", "__bool__", "__int__", "__float__")
    assert sum(counts[0][name] for name in reads) == copy_count


def test_prefetching_encodes_two_chunks_ahead_and_changes_no_result(create_predictor):
    predictor = create_predictor(ud_constraints=True)
    predictor.chunk_word_count = 1
    expected = [*predictor.parse(SENTENCES[:6])]
    predictor.prefetch_count, inputs = 1, iter(SENTENCES[:6])
    parsed = predictor.parse(inputs)
    first = next(parsed)
    assert length_hint(inputs) == 3
    assert [first, *parsed] == expected


@pytest.mark.parametrize(("free_gib", "expected"), [(0, 1), (2, 2048), (15, 16_384), (79, 32_768)])
def test_gpu_batch_size_follows_the_free_memory(monkeypatch, free_gib, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * 2**30, 80 * 2**30))
    assert select_batch_size(torch.device("cuda", 0), bytes_per_subword=2**18) == expected


def test_continued_model_takes_the_setting_from_its_recipe(tiny_model, tiny_recipe, tmp_path):
    options = ["--set=model.ud_constraints=true", "--set=training.epochs=1", "--init", tiny_model]
    run_udgraft("train", "--recipe", tiny_recipe, "--train", FRENCH, "--out", tmp_path, *options)
    assert not read_model_metadata(tiny_model).settings.ud_constraints
    assert read_model_metadata(tmp_path / "model").settings.ud_constraints
