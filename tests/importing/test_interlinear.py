import pytest
from pympi import Eaf

from support import INPUTS, assert_input_error

SOURCES = INPUTS / "sources"


def test_toolbox_sample_has_translations_and_word_glosses(run_import):
    imported = run_import(SOURCES / "toolbox.txt")
    assert imported.pairs == [
        ("Il-kelb jiekol il-laħam.", "en", "The dog eats the meat."),
        ("It-tifla qrat il-ktieb.", "en", "The girl read the book."),
    ]
    assert imported.entries == [
        ("Il-kelb", "dog", "n"),
        ("jiekol", "eat.IPFV", "v"),
        ("il-laħam", "meat", "n"),
        ("It-tifla", "girl", "n"),
        ("qrat", "read", "v"),
        ("il-ktieb", "book", "n"),
    ]


def test_flex_sample_has_a_translation_and_word_glosses(run_import):
    imported = run_import(SOURCES / "story.flextext")
    assert imported.pairs == [("Il-kelb jiekol.", "en", "The dog eats.")]
    assert imported.entries == [("Il-kelb", "the dog", "n"), ("jiekol", "eats", "v")]


def test_toolbox_joins_wrapped_lines_and_aligns_columns_by_bytes(run_import):
    text = (
        "\\ref 1\n"
        "\\tx Ġew    ħafna\n"
        "\\mb ġ   u  ħafna\n"
        "\\ge come PL a lot\n"
        "\\ps v    x  adv\n\n"
        "\\tx nies xyz.\n\\mb nies xyz\n\\ge people ***\n"
        "\\ft Many of the people\ncame.\n\\nt A note.\n"
        "\\ref 2\n\\ft It is cold.\n\\tx Kiesaħ.\n"
    )
    imported = run_import(("a.db", text))
    assert imported.pairs == [
        ("Ġew ħafna nies xyz.", "en", "Many of the people came."),
        ("Kiesaħ.", "en", "It is cold."),
    ]
    assert [entry[:2] for entry in imported.entries] == [
        ("Ġew", "come PL"),
        ("ħafna", "a lot"),
        ("nies", "people"),
    ]


def test_toolbox_with_other_markers_names_the_option(run_import):
    source = ("a.txt", "\\nr 1\n\\mlt Ġie r-raġel.\n\\fin Mies tuli.\n\\mlt Iva.\n\\fin Joo.\n")
    assert_input_error(run_import(source).result, "--field text=NAME", "'mlt'")
    imported = run_import(source, "--field=text=\\mlt", "--field=translation=fin")
    assert imported.pairs == [("Ġie r-raġel.", "fi", "Mies tuli."), ("Iva.", "fi", "Joo.")]


def test_mdf_dictionary_has_senses_subentries_and_examples(run_import):
    text = (
        "\\_sh v3.0 400 MDF 4.0\n\\lx ħin\n\\ps n\n\\sn 1\n\\ge time\n\\de a point in time\n"
        "\\xv X'ħin hu?\n\\xe What time is it?\n\\sn 2\n\\ge free_time\n\\ps v\n\\de to be due\n"
        "\\se kull ħin\n\\ge always\n\\ps adv\n\\lx -a\n\\ge FEM\n"
    )
    imported = run_import(("a.sfm", text))
    assert imported.entries == [
        ("ħin", "time", "n"),
        ("ħin", "free time", "n"),
        ("ħin", "to be due", "v"),
        ("kull ħin", "always", "adv"),
    ]
    assert imported.pairs == [("X'ħin hu?", "en", "What time is it?")]


def test_flex_text_is_rebuilt_from_words_and_glossed_by_stems(run_import):
    item = '<item type="{}" lang="{}">{}</item>'.format
    words = [
        item("punct", "mt", "“"),
        item("txt", "mt-fonipa", "jɪːkol")
        + item("txt", "mt", "Jiekol")
        + f'<morphemes><morph type="prefix">{item("txt", "mt", "j")}{item("gls", "en", "he")}'
        + f"</morph><morph>{item('gls', 'it', 'mangiare')}{item('gls', 'en', 'eat')}"
        + f"{item('msa', 'en', 'vt')}</morph></morphemes>",
        item("txt", "mt", "issa"),
        item("punct", "mt", ".”"),
    ]
    phrase = f"<words><word>{'</word><word>'.join(words)}</word></words>{item('gls', 'it', 'Ora.')}"
    xml = f"<paragraph><phrases><phrase>{phrase}</phrase></phrases></paragraph>"
    imported = run_import(
        ("a.xml", f"<document><interlinear-text>{xml}</interlinear-text></document>")
    )
    assert imported.pairs == [("“Jiekol issa.”", "it", "Ora.")]
    assert imported.entries == [("Jiekol", "eat", "vt")]


def test_lift_dictionary_has_entries_and_examples(run_import):
    form = '<form lang="{}"><text>{}</text></form>'.format
    xml = f"""<lift><entry><lexical-unit>{form("mt", "kelb")}</lexical-unit>
        <sense><grammatical-info value="Noun"/><gloss lang="en"><text>dog</text></gloss>
        <example>{form("mt", "Il-kelb <span>ġie</span>.")}
        <translation>{form("en", "The dog came.")}</translation></example></sense></entry>
        <entry><lexical-unit>{form("mt", "a")}</lexical-unit>
        <trait name="morph-type" value="suffix"/>
        <sense><gloss lang="en"><text>her</text></gloss></sense></entry></lift>"""
    imported = run_import(("a.lift", xml))
    assert imported.entries == [("kelb", "dog", "Noun")]
    assert imported.pairs == [("Il-kelb ġie.", "en", "The dog came.")]


def test_tmx_omits_formatting_codes_and_requires_the_language(run_import):
    xml = """<?xml version="1.0" encoding="utf-16"?><!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><body><tu>
        <tuv xml:lang="EN-GB"><note>x</note><seg>The <hi>dog</hi> came.</seg></tuv>
        <tuv xml:lang="mt-MT"><seg>Il-kelb <bpt i="1">&lt;b></bpt>ġie.</seg></tuv></tu>
        <tu><tuv xml:lang="en"><seg>Untranslated.</seg></tuv></tu></body></tmx>"""
    source = ("a.tmx", xml.encode("utf-16"))
    assert_input_error(run_import(source, lang="cy").result, "has no Welsh", "mt-MT")
    assert run_import(source).pairs == [("Il-kelb ġie.", "en", "The dog came.")]


@pytest.mark.parametrize("name", ["a.tmx", "a.flextext", "a.lift", "a.eaf"])
def test_truncated_xml_is_an_input_error(run_import, name):
    assert_input_error(run_import((name, "<a>\n<b>")).result, name, "line 2")


def add_elan_tier(document, name, parent, constraint, values):
    """Add `values`, which are (parent annotation ID, text), with the IDs `<name><index>`."""
    document.add_linguistic_type(f"type-{len(document.tiers)}", constraint, False)
    document.add_tier(name, f"type-{len(document.tiers)}", parent)
    for index, (parent_id, text) in enumerate(values):
        document.tiers[name][1][f"{name}{index}"] = (parent_id, text, None, None)


@pytest.mark.parametrize(
    "names",
    [
        "ref@A tx@A mb@A ge@A ft@A",
        "A_phrase-segnum-en A_word-txt-mt A_morph-txt-mt A_morph-gls-en A_phrase-gls-en",
    ],
)
def test_elan_tier_hierarchies(run_import, tmp_path, names):
    root, words, morphemes, glosses, translation = names.split()
    document = Eaf()
    document.add_tier(root)
    document.add_annotation(root, 0, 900, "001")
    (root_id,) = document.tiers[root][0]
    subdivision, association = "Symbolic_Subdivision", "Symbolic_Association"
    add_elan_tier(document, words, root, subdivision, [(root_id, "Ġie"), (root_id, "l-kelb.")])
    parts = [(f"{words}0", "ġie"), (f"{words}1", "l-"), (f"{words}1", "kelb")]
    add_elan_tier(document, morphemes, words, subdivision, parts)
    parts = [(f"{morphemes}{i}", gloss) for i, gloss in enumerate(["come", "DEF-", "dog"])]
    add_elan_tier(document, glosses, morphemes, association, parts)
    add_elan_tier(document, translation, root, association, [(root_id, "The dog came.")])
    document.to_file(tmp_path / "a.eaf")
    imported = run_import(tmp_path / "a.eaf")
    assert imported.pairs == [("Ġie l-kelb.", "en", "The dog came.")]
    assert imported.entries == [("Ġie", "come", ""), ("l-kelb", "dog", "")]


def test_elan_independent_tiers_are_paired_by_time(run_import, tmp_path):
    document = Eaf()
    annotations = [
        ("Ana", 1000, 1900, "Iva, ġie."),
        ("Ana", 0, 900, "Ġie l-kelb?"),
        ("English translation", 20, 950, "Did the dog come?"),
        ("Pawlu", 0, 900, "Le."),
    ]
    for name, *annotation in annotations:
        if name not in document.tiers:
            document.add_tier(name)
        document.add_annotation(name, *annotation)
    document.to_file(path := tmp_path / "a.eaf")
    assert_input_error(run_import(path).result, "which tier has the text", "'Ana'")
    imported = run_import(path, "--field=text=Ana")
    assert imported.lines == ["Ġie l-kelb?", "Iva, ġie."]
    assert imported.pairs == [("Ġie l-kelb?", "en", "Did the dog come?")]
