from pathlib import Path

import pytest

from udgraft.data.directory import SAMPLE_DATA
from udgraft.data.isolation import ZeroShotPolicy
from udgraft.errors import InputError
from udgraft.runs.loader import load_recipe
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.languages import resolve_language

WITHHOLD_IRISH = ZeroShotPolicy.from_labels(["Irish"])


@pytest.fixture
def catalogue():
    return Catalogue(SAMPLE_DATA / "ud")


def test_label_that_is_no_language_is_rejected(catalogue):
    with pytest.raises(InputError, match=r"'Irsh' in data\.withhold"):
        ZeroShotPolicy.from_labels(["Irsh"], catalogue)
    targets = [resolve_language("my-dialect")]
    assert ZeroShotPolicy.from_labels(["my-dialect"], catalogue, targets).codes == {"my-dialect"}


def test_language_without_a_treebank_is_reported_once(catalogue, monkeypatch):
    messages = []
    monkeypatch.setattr("udgraft.data.isolation.log_warning", lambda text, _: messages.append(text))
    for _ in range(2):
        assert ZeroShotPolicy.from_labels(["gaa", "ga"], catalogue).codes == {"gaa", "ga"}
    (message,) = messages
    assert "'gaa'" in message


def test_teacher_and_student_withhold_the_union_of_their_languages(catalogue):
    overrides = ['data.withhold=["ga_sample"]', 'student.data.withhold=["French"]']
    recipe = load_recipe("sample", overrides)
    recipe = ZeroShotPolicy.from_recipes([recipe], catalogue).apply_to_recipe(recipe)
    assert recipe.data.withhold == recipe.derive_student_recipe().data.withhold == ["fr", "ga"]
    policy = ZeroShotPolicy.from_recipes([recipe], catalogue, include_zero_shot=True)
    assert policy.codes == {"br", "fr", "ga", "tl", "yo"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["en", "ga"],), "trained on"),
        ((["gle"],), "trained on"),
        (([""], [], ["irish.conllu"]), "trained on"),
        ((["en"], ["gle"]), "selected on"),
    ],
)
def test_model_that_saw_a_withheld_language_is_rejected(arguments, message):
    WITHHOLD_IRISH.check_model(Path("model"), ["en", ""], ["en"], ["mine.conllu"])
    with pytest.raises(InputError, match=f"model: was {message}.*'ga'"):
        WITHHOLD_IRISH.check_model(Path("model"), *arguments)


def test_trained_language_is_never_zero_shot(catalogue):
    irish, breton = map(catalogue.resolve_language, ["ga", "br"])
    assert WITHHOLD_IRISH.get_resource_level(irish, catalogue) == "zero-shot"
    assert ZeroShotPolicy().get_resource_level(breton, catalogue, ["en"]) == "zero-shot"
    assert ZeroShotPolicy().get_resource_level(breton, catalogue, ["bre"]) == "few-shot"


def test_arm_cannot_train_on_folds_or_a_teacher_of_a_withheld_language():
    with pytest.raises(InputError, match="ga is declared zero-shot"):
        WITHHOLD_IRISH.check_folds("few-shot", [resolve_language("gle")])
    with pytest.raises(InputError, match="withholds ga, but its teacher first does not"):
        WITHHOLD_IRISH.check_teacher_arm("second", "first", ZeroShotPolicy())
