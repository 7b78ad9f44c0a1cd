import re
import shutil

import pytest

from support import INPUTS
from udgraft.data.directory import SAMPLE_DATA
from udgraft.data.sources import list_synthetic_files, select_catalogue_sources, select_file_sources
from udgraft.errors import InputError
from udgraft.runs.loader import load_recipe
from udgraft.runs.recipe import DataSettings
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.conllu import read_conllu
from udgraft.treebank.files import is_file_without_text

SAMPLE_UD = SAMPLE_DATA / "ud"
IRISH_TRAIN = SAMPLE_UD / "UD_Irish-Sample" / "ga_sample-ud-train.conllu"
IRISH_LABELS = ["ga", "gle", "Irish", "ga-IE", "Irish-Sample", "UD_Irish-Sample", "ga_sample"]
SYNTHETIC_TEXT = "# synthetic = graft\n1\ta\t_\tX\t_\t_\t0\troot\t_\t_\n\n"


def select_word_limits(targets=(), ud=SAMPLE_UD, treebanks=("English-Sample",), **settings):
    """Return `max_words` by the short name of each selected training treebank."""
    catalogue = Catalogue(ud)
    settings = DataSettings(treebanks=treebanks, words_per_treebank=50, **settings)
    languages = [*map(catalogue.resolve_language, targets)]
    sources = select_catalogue_sources(catalogue, settings, languages)
    return {t.name.removesuffix("-Sample"): t.max_words for t in sources.train}


@pytest.fixture
def masked_file(tmp_path):
    """Return a large French training file without text, in a copy of the sample's `ud/`."""
    ud = shutil.copytree(SAMPLE_UD, tmp_path / "ud")
    text = (ud / "UD_French-Sample/fr_sample-ud-train.conllu").read_text("utf-8")
    masked = re.sub(r"(?m)^(\d+)\t\w+\t[^\t]*", r"\1\t_\t_", text)  # Punctuation remains.
    masked = re.sub(r"(?m)^(\d+-\d+)\t[^\t]*", r"\1\t__", masked)  # As in English-GUMReddit.
    path = ud / "UD_French-Large" / "fr_large-ud-train.conllu"
    path.parent.mkdir()
    path.write_text(text + masked * 4, "utf-8")
    return path


def test_withheld_treebank_is_omitted_and_target_treebank_is_added():
    catalogue = Catalogue(SAMPLE_UD)
    treebanks = ["French-Sample", "English-EWT"]
    settings = DataSettings(treebanks=treebanks, withhold=["fra"], words_per_treebank=50)
    targets = [*map(catalogue.resolve_language, ["ga", "fr", "br"])]
    sources = select_catalogue_sources(catalogue, settings, targets)
    limits = {treebank.name: treebank.max_words for treebank in sources.train}
    assert limits == {"English-Sample": 50, "Irish-Sample": None}
    assert [treebank.name for treebank in sources.dev] == ["English-Sample", "Irish-Sample"]


@pytest.mark.parametrize("label", IRISH_LABELS)
def test_withhold_applies_in_any_spelling(label):
    limits = select_word_limits(treebanks="all", withhold=[label])
    assert list(limits) == ["English", "French", "Indonesian"]
    for train, dev in ([IRISH_TRAIN], []), ([INPUTS / "empty_nodes.conllu"], [IRISH_TRAIN]):
        with pytest.raises(InputError, match="gold treebank of 'ga'"):
            select_file_sources(train, dev, withhold=[label])


@pytest.mark.parametrize(
    "name", ["gle_mine-ud-train.conllu", "irish.conllu", "UD_Irish-X/a.conllu"]
)
def test_withhold_rejects_a_renamed_gold_file_but_not_synthetic_trees(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    shutil.copyfile(IRISH_TRAIN, path)
    with pytest.raises(InputError, match="gold treebank of 'ga'"):
        select_file_sources([path], [], withhold=["ga"])
    path.write_text(SYNTHETIC_TEXT)
    assert len(select_file_sources([path], [], withhold=["ga"]).train) == 1


def test_absent_treebank_is_replaced_only_within_its_language(masked_file):
    ud = masked_file.parents[1]
    assert select_word_limits([], ud, ["French-GSD", "Thai-TUD"]) == {"French": 50}
    with pytest.raises(InputError, match="Thai-TUD"):
        select_word_limits([], ud, ["Thai-TUD"])


@pytest.mark.parametrize("name", ["laptop", "standard"])
def test_bundled_recipes_select_the_whole_sample(name):
    assert len(select_word_limits(treebanks=load_recipe(name).data.treebanks)) == 4


def test_dev_fallback_trains_on_the_dev_set_of_a_named_source_only(tmp_path):
    ud = shutil.copytree(SAMPLE_UD, tmp_path / "ud")
    train = ud / IRISH_TRAIN.relative_to(SAMPLE_UD)
    dev = train.replace(train.with_name("ga_sample-ud-dev.conllu"))
    catalogue = Catalogue(ud)

    def select_paths(targets=(), treebanks=("English-Sample", "Irish-Sample"), **settings):
        settings = DataSettings(treebanks=treebanks, **settings)
        languages = [*map(catalogue.resolve_language, targets)]
        sources = select_catalogue_sources(catalogue, settings, languages)
        return [{treebank.paths[0] for treebank in split} for split in (sources.train, sources.dev)]

    train_paths, dev_paths = select_paths(dev_fallback=True)
    assert dev in train_paths - dev_paths
    assert dev not in select_paths()[0]
    assert dev not in select_paths(["ga"], dev_fallback=True)[0]
    assert dev not in select_paths(dev_fallback=True, withhold=["ga"])[0]
    assert dev not in select_paths(treebanks="all", dev_fallback=True)[0]


def test_mostly_masked_file_is_never_selected(masked_file):
    assert is_file_without_text(masked_file)
    assert not is_file_without_text(IRISH_TRAIN)
    assert [sentence.lacks_text for sentence in read_conllu(masked_file)][-20:] == [True] * 20
    ud = masked_file.parents[1]
    assert "French-Large" not in select_word_limits([], ud, "all")
    assert select_word_limits(["es"], ud, neighbours=1) == {"English": 50, "French": 50}
    with pytest.raises(InputError, match="has no text"):
        select_file_sources([masked_file], [])


def test_nearest_language_of_each_target_gets_neighbour_weight():
    limits = select_word_limits(["cy", "ms", "es"], neighbours=1, neighbour_weight=2)
    assert limits == {"English": 50, "French": 100, "Indonesian": 100, "Irish": 100}


@pytest.mark.parametrize("target", ["ja", "no-such-language"])
def test_distant_or_unknown_target_has_no_neighbour(target):
    assert select_word_limits([target], neighbours=3, neighbour_weight=2) == {"English": 50}


def test_withheld_language_is_not_a_neighbour():
    assert "Irish" not in select_word_limits(["gd"], neighbours=3, withhold=["ga"])


def test_neighbours_require_uriel(monkeypatch):
    monkeypatch.setattr("udgraft.data.sources.has_uriel", lambda: False)
    with pytest.raises(InputError, match=r"\[typology\]"):
        select_word_limits(["cy"], neighbours=1)


@pytest.mark.parametrize(
    ("name", "message"),
    [("ga_sample-ud-test.conllu", "is a UD test set"), ("ga.conllu", "is not synthetic")],
)
def test_gold_file_in_synthetic_directory_is_rejected(tmp_path, name, message):
    (tmp_path / "br.conllu").write_text(SYNTHETIC_TEXT)
    assert list_synthetic_files(tmp_path) == [tmp_path / "br.conllu"]
    shutil.copyfile(IRISH_TRAIN, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: {message}"):
        list_synthetic_files(tmp_path)
