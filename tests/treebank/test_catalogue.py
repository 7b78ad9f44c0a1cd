from pathlib import Path

import pytest

from udgraft.data.directory import SAMPLE_DATA
from udgraft.errors import InputError
from udgraft.treebank.catalogue import Catalogue, get_language_code, read_licence
from udgraft.treebank.languages import resolve_language

LABELS_BY_CODE = {
    "br": ["br", "BR", "bre", "Breton", " breton "],
    "tl": ["tgl", "fil", "Filipino", "tl-PH", "tl_PH", "tgl_Latn", "fil-Latn-PH"],
    "ga": ["Irish-Sample", "UD_Irish-Sample", "ga_sample", "gle_mine-ud-train.conllu.gz"],
    "sme": ["se", "sme", "North Sami", "Northern Sami", "UD_North_Sami-Giella", "se-NO"],
    "no": ["nb", "nob_Latn", "Norwegian-Bokmaal"],
    "zh": ["cmn", "zh_cn", "zh-Hant-TW", "Mandarin"],
    "kmr": ["ku", "Kurmanji", "kmr_Latn"],
    "yue": ["yue_Hant"],
    "gaa": ["gaa"],
    "my": ["my-MM", "mya_Mymr"],
    "my-dialect": ["my-dialect"],
    "my-text": ["my-text"],
    "my_corpus": ["my corpus", "my_corpus"],
}


@pytest.mark.parametrize(("code", "labels"), LABELS_BY_CODE.items())
def test_all_spellings_resolve_to_one_code(code, labels):
    for resolve_label in (resolve_language, Catalogue(SAMPLE_DATA / "ud").resolve_language):
        languages = [*map(resolve_label, labels)]
        assert [language.code for language in languages] == [code] * len(labels)
        assert [resolve_label(language.label) for language in languages] == languages
        assert all(map(resolve_label(code).has_alias, labels))


def test_path_is_rejected_as_language_label():
    with pytest.raises(InputError, match="not a language"):
        resolve_language("../br")


def test_file_name_gives_the_ud_code():
    names = ["gle_mine-ud-train.conllu", "sme_giella-ud-test.conllu", "mine.conllu"]
    assert [get_language_code(Path(name)) for name in names] == ["ga", "sme", ""]
    assert resolve_language("fil").equivalent_codes == ("tl", "fil")


@pytest.mark.parametrize(
    ("label", "available", "expected"),
    [
        ("fil", ["tl", "fil", "en"], ["fil"]),
        ("Filipino", ["tl", "fil"], ["fil"]),
        ("tl-PH", ["tl", "fil"], ["tl"]),
        ("tl", ["fil", "tl_old"], ["fil"]),
        ("sme", ["se"], ["se"]),
        ("zh-Hant", ["zh", "zh-Hans", "zh-Hant"], ["zh-Hant"]),
        ("br", ["br", "breton"], ["br", "breton"]),
        ("nn", ["nb", "no"], []),
    ],
)
def test_file_with_the_requested_spelling_is_preferred(label, available, expected):
    matches = resolve_language(label).select_best_matches({Path(name): name for name in available})
    assert [path.name for path in matches] == expected


@pytest.mark.parametrize(("label", "code"), [("fil", "tl"), ("nb", "no"), ("nn", "no")])
def test_held_out_files_are_found_under_an_equivalent_code(tmp_path, label, code):
    path = tmp_path / "UD_Any-Name" / f"{code}_name-ud-test.conllu"
    path.parent.mkdir()
    path.touch()
    catalogue = Catalogue(tmp_path)
    assert catalogue.get_held_out_files(catalogue.resolve_language(label)) == [path]


def test_catalogue_describes_the_bundled_sample():
    catalogue = Catalogue(SAMPLE_DATA / "ud")
    (irish,) = catalogue.get_treebanks(catalogue.resolve_language("gle"))
    assert (irish.name, irish.training_sentence_count) == ("Irish-Sample", 45)
    assert read_licence(irish.train[0]) == "CC0 1.0"
    assert catalogue.get_resource_level(catalogue.resolve_language("br")) == "zero-shot"
    labels = ["irish-sample", "UD_Irish-Sample", "ga_sample", "ga_sample-ud-dev.conllu", "ga"]
    assert [*map(catalogue.find_treebank, labels)] == [irish] * 4 + [None]


def test_resource_levels_agree_with_the_paper(real_data):
    catalogue = Catalogue(real_data / "ud")

    def get_levels(labels):
        languages = map(catalogue.resolve_language, labels.split(","))
        return set(map(catalogue.get_resource_level, languages))

    assert get_levels("br,tl,yo") == {"zero-shot"}
    assert get_levels("hu,kk,lt,mr,ta,North Sami") == {"few-shot"}
    assert get_levels("en,Scottish_Gaelic") == {"high-resource"}
