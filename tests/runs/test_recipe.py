import pytest

from udgraft.errors import InputError
from udgraft.runs.loader import load_recipe


@pytest.mark.parametrize("name", ["sample", "laptop", "standard", "v2.13", "udify-v2.13"])
def test_bundled_recipes_load(name):
    assert load_recipe(name).name == name


def test_overrides_accept_toml_values_or_bare_strings():
    recipe = load_recipe(
        "laptop", ["training.epochs=3", "model.layers=all", "data.withhold=['cy']"]
    )
    assert (recipe.training.epochs, recipe.model.layers, recipe.data.withhold) == (3, "all", ["cy"])


def test_student_recipe_overrides_only_the_listed_keys():
    recipe = load_recipe("laptop")
    student = recipe.derive_student_recipe()
    assert (student.training.epochs, student.training.batch_subwords) == (1, 384)
    assert student.data.treebanks == recipe.data.treebanks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nepoch = 3", "training.epoch: no such setting"),
        ("[training]\nepochs = 0", "training.epochs: Input should be greater than 0"),
        ("[student.training]\nrate = 1", "student.training.rate: no such setting"),
        ("[text]\nmin_words = 60", r"min_words \(60\) exceeds max_words \(50\)"),
        ("seed = ", "not valid TOML"),
    ],
)
def test_validation_error_names_the_file_and_key(tmp_path, text, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(InputError, match=f"custom.toml: .*{message}"):
        load_recipe(str(tmp_path / "custom.toml"))
