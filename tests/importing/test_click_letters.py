from udgraft.data.word_lists import _split_alternatives
from udgraft.importing.interlinear import _EDGE_PUNCTUATION


def test_initial_click_letters_are_part_of_a_form():
    assert _split_alternatives("/gôa; //gam, a/b / c") == ["/gôa", "//gam", "a", "b", "c"]
    forms = [_EDGE_PUNCTUATION.sub("", form) for form in ("“!ore,", "/gôa!", "(ri)")]
    assert forms == ["!ore", "/gôa", "ri"]
