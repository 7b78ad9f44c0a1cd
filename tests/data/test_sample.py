"""The bundled sample's test sets for its target languages."""

import pytest

from support import assert_valid_ud
from udgraft.data.directory import SAMPLE_DATA
from udgraft.text.filtering import LeakFilter
from udgraft.treebank.conllu import read_conllu

TEST_SETS = {code: [*SAMPLE_DATA.glob(f"ud/*/{code}_*.conllu")] for code in ("br", "tl", "yo")}


@pytest.mark.parametrize("code", TEST_SETS)
def test_test_set_is_valid_marked_and_disjoint_from_the_text(code):
    (path,) = TEST_SETS[code]
    assert_valid_ud(path)
    assert {s.get_comment("annotation") for s in read_conllu(path)} == {"model-labelled"}
    texts = [text.read_text("utf-8") for text in SAMPLE_DATA.glob(f"*/*{code}.txt")]
    assert len(texts) == 2
    lines = "".join(texts).splitlines()
    assert [*LeakFilter.from_files([path]).remove_leaks(lines)] == lines
