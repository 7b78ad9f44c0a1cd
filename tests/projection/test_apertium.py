import shutil
from pathlib import Path

import pytest

from support import make_sentence
from udgraft.errors import InputError
from udgraft.projection.apertium import apply_readings, load_lexicon, parse_stream

BRETON = Path("/usr/share/apertium/apertium-br-fr/br-fr.automorf.bin")
STREAM = r"""[<p ^not/a<n>$>] \^ ^досуна/дос<n><px3sp><dat>$
^жаз/жаз<n><nom>/жаз<v><tv><imp><p2><sg>$ ^келеби/кел<v><iv><aor><p3><sg>+бы<qst>$
^a\/b/a\/b<np>$ ^xyz/*xyz$ ^took out/take<vblex><past># out$ ^$
"""


def test_stream_readings_are_converted_to_ud():
    assert {form: tuple(readings[0]) for form, readings in parse_stream(STREAM).items()} == {
        "досуна": ("дос", "NOUN", "Case=Dat|Person[psor]=3"),
        "жаз": ("жаз", "NOUN", "Case=Nom"),
        "келеби": ("кел", "VERB", "Aspect=Hab|Number=Sing|Person=3|VerbForm=Fin"),
        "a/b": ("a/b", "PROPN", "_"),
        "took out": ("take out", "VERB", "Tense=Past"),
    }


def test_projected_tag_selects_the_reading():
    words = make_sentence("Жаз жаз xyz").words
    words[0].upos = words[2].upos = "VERB"
    apply_readings(words, parse_stream(STREAM))
    assert [(w.lemma, w.upos) for w in words] == [("жаз", "VERB"), ("жаз", "NOUN"), ("_", "VERB")]


def test_file_without_analyses_is_rejected(tmp_path):
    (tmp_path / "saved.txt").write_text("just words")
    with pytest.raises(InputError, match="gives no analysis"):
        load_lexicon(tmp_path / "saved.txt", ["just"])


@pytest.mark.skipif(
    not (BRETON.exists() and shutil.which("lt-proc")), reason="needs apertium-br-fr"
)
def test_compiled_analyser_analyses_each_word_separately():
    lexicon = load_lexicon(BRETON, ["c'hazh", "Evit", "ma", "[", "^", "a\\", "teuio"])
    assert lexicon["c'hazh"][0] == ("kazh", "NOUN", "Gender=Masc|Number=Sing")
    assert lexicon["Evit"][0][:2] == ("evit", "ADP")
    assert lexicon["teuio"][0].lemma == "dont"
