import random
import re
import textwrap
import unicodedata
from contextlib import suppress
from itertools import product

import pytest

from support import assert_input_error, make_sentence, run_udgraft
from udgraft.errors import InputError
from udgraft.text.analyser import Analyser, Reading, find_rule_file, transducer
from udgraft.text.analyser.grammar import Grammar
from udgraft.text.analyser.transducer import Transducer, compile_expression
from udgraft.treebank.conllu import parse_conllu

pytest.importorskip("pyfoma")

PLURALS = """\
# English plurals
define ies = .+ y:(ie)   # pony, ponies
roots nouns = cat
    pony
word mice=mouse => NOUN Number=Plur
rule -s ies? nouns => noun Number=Plur
define accent = .+ | .+ é:e
rule re-? -ed accent if known => VERB VerbForm=Part|Tense=Past
token du => de le
token à => a a
define clitic = .+ \\+:'' \\' ll
split clitic if known
"""


@pytest.fixture(scope="module")
def grammar():
    return Grammar(find_rule_file("tagalog"))


@pytest.fixture(scope="module")
def tagalog(grammar):
    return Analyser(grammar, {})


@pytest.fixture
def load_rules(tmp_path):
    def load_analyser(text, words=None):
        (tmp_path / "my.rules").write_bytes(text.encode())
        return Analyser.load(str(tmp_path / "my.rules"), words or {})

    return load_analyser


@pytest.mark.parametrize(
    ("form", "lemma", "feats"),
    [
        ("sumulat", "sulat", "Aspect=Perf|Mood=Ind|Voice=Act"),
        ("umaalis", "alis", "Aspect=Imp|Mood=Ind|Voice=Act"),
        ("darating", "dating", "Aspect=Prosp|Mood=Ind|Voice=Act"),
        ("nag-aaral", "aral", "Aspect=Imp|Mood=Ind|Voice=Act"),
        ("nagtatrabaho", "trabaho", "Aspect=Imp|Mood=Ind|Voice=Act"),
        ("nag-isip-isip", "isip", "Aspect=Perf|Mood=Ind|Voice=Act"),
        ("niluto", "luto", "Aspect=Perf|Mood=Ind|Voice=Pass"),
        ("ibinibigay", "bigay", "Aspect=Imp|Mood=Ind|Voice=Pass"),
        ("sasabihin", "sabi", "Aspect=Prosp|Mood=Ind|Voice=Pass"),
        ("lutuin", "luto", "Voice=Pass"),
        ("binayaran", "bayad", "Aspect=Perf|Mood=Ind|Voice=Lfoc"),
        ("buksan", "bukas", "Voice=Lfoc"),
        ("narinig", "dinig", "Aspect=Perf|Mood=Pot|Voice=Pass"),
        ("nakakita", "kita", "Aspect=Perf|Mood=Pot|Voice=Act"),
        ("nanahi", "tahi", "Aspect=Perf|Mood=Ind|Voice=Act"),
        ("ipinanulat", "sulat", "Aspect=Perf|Mood=Ind|Voice=Ifoc"),
        ("magaganda", "maganda", "Degree=Pos|Number=Plur"),
        ("pagbasa", "pagbasa", "_"),
        ("niya", "siya", "Case=Gen|Number=Sing|Person=3|PronType=Prs"),
    ],
)
def test_tagalog_lemmas_and_features(tagalog, form, lemma, feats):
    reading = tagalog.analyse(form)
    assert (reading.lemma, reading.feats) == (lemma, feats)


def test_generated_paradigms_resolve_to_their_roots(grammar):
    generator = random.Random(0)
    paradigms = {}
    for _ in range(10):
        root = "".join(map(generator.choice, ["bgst", "aiu", "bgst", "aiu", "ptk"]))
        if root[:2] != root[2:4]:
            copied = root[:2] + root
            forms = [
                stem[0] + infix + stem[1:] for stem in (root, copied) for infix in ("um", "in")
            ]
            paradigms[root] = [*forms, f"nag{root}", f"mag{copied}", f"{root}in", f"i{root}"]
    analyser = Analyser(grammar, {form: 1 for forms in paradigms.values() for form in forms})
    for root, forms in paradigms.items():
        assert [analyser.analyse(form).lemma for form in forms] == [root] * len(forms)


@pytest.mark.parametrize(
    "expected",
    [
        "magandang maganda -ng",
        "Aking Akin -ng",
        "ISANG ISA -NG",
        "Ako’y Ako ’y",
        "iba't iba 't",
        "hanggang hanggang",
        "dumating dumating",
        "saging saging",
        "ang ang",
    ],
)
def test_tagalog_multiword_tokens(tagalog, expected):
    token, *words = expected.split()
    assert tagalog.split(token) == words


def test_word_counts_select_the_host(grammar, tagalog):
    assert tagalog.split("kotseng") == ["kotseng"]
    assert tagalog.split("kotseng", is_multiword=True) == ["kotse", "-ng"]
    with_counts = Analyser(grammar, {"kotse": 9, "balo": 1, "balon": 7, "bei": 1, "being": 500})
    assert [with_counts.split(token)[0] for token in ("kotseng", "balong", "being")] == [
        "kotse", "balon", "being"
    ]  # fmt: skip


def test_capitalization_is_interpreted_by_position(tagalog):
    sentence = make_sentence('Bata si Sumulong . " Kumain ka')
    tagalog.annotate_sentence(sentence)
    assert [w.lemma for w in sentence.words] == ["bata", "si", "Sumulong", ".", '"', "kain", "ikaw"]
    assert tagalog.analyse("Kumain").lemma == "kain"
    assert tagalog.analyse("Nagasaki") is None


@pytest.mark.parametrize(
    "text",
    [
        PLURALS,
        "\ufeff" + unicodedata.normalize("NFD", PLURALS).replace("\n", "\r\n\r\n"),
        textwrap.indent(PLURALS.replace("rule", "Rule"), "  "),
    ],
)
def test_user_rule_file_loads_in_any_encoding_variant(load_rules, text):
    analyser = load_rules(text, {"paint": 2, "painted": 1, "café": 1, "recafeed": 1})
    assert analyser.analyse("ponies") == Reading("pony", "NOUN", "Number=Plur")
    assert analyser.analyse("Mice").lemma == "mouse"
    assert analyser.analyse("repainted") == Reading("paint", "VERB", "Tense=Past|VerbForm=Part")
    assert analyser.analyse("cafeed").lemma == "café"
    assert analyser.analyse("dogs") is analyser.analyse("sled") is None
    assert [analyser.split(token) for token in ("cat'll", "x'll")] == [["cat", "'ll"], ["x'll"]]
    assert analyser.split("Du") == ["De", "le"]
    assert analyser.split("À") == ["A", "a"]


@pytest.mark.parametrize(
    "expression",
    ["a:b .* | .* '':(cc) <1>", "$^rewrite(a:b / _ c)", "$^twice([ab] c?) .*", "[^a] 'bc':x? \\.?"],
)
def test_transducer_matches_pyfoma(expression):
    fst = compile_expression(expression, {})
    compiled = Transducer(fst)
    for length in range(5):
        for text in map("".join, product("abcz", repeat=length)):
            if "'bc'" in expression and text.startswith("bc"):
                continue  # pyfoma reads the longest symbol only.
            assert set(compiled.transduce_string(text, to_lemma=False)) == set(fst.generate(text))
            assert set(compiled.transduce_string(text, to_lemma=True)) == set(fst.analyze(text))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("define x = (a", "parenthesis"),
        ("define x = a |", "operand"),
        ("define x = $y", "not found"),
        ("define x = $^__import__(os)", "not defined"),
        ("define x = $^twice(a*)", "at most"),
        ("define x = $^invert(a, b)", "cannot compile"),
        ("define doubled = a", "already defined"),
        ("rule nothing => VERB", "not defined above"),
        ("rule -s => Nouns", "not a universal tag"),
        ("rule -s => NOUN plural", "Name=Value"),
        ("word a", "twice"),
        ("define x = ‘’:a", "write ' for ’"),
        ("roots x = cat, dog", "spaces only"),
        ("word cat,dog", "spaces only"),
        ("roots x = cat\n  rule -s x => NOUN", "indented"),
        ("token du", "token FORM"),
        ("version 2", "expected version 1"),
        ("import os", "unknown keyword"),
    ],
)
def test_syntax_errors_report_file_and_line(load_rules, statement, message):
    with pytest.raises(InputError, match=rf"my\.rules, line 3: .*{re.escape(message)}"):
        load_rules(f"word a\n\n{statement}\n")


def test_lookup_and_compilation_are_bounded(load_rules, tagalog, monkeypatch):
    looping = load_rules("define loop = ([a-z]:'' | .)*\nrule loop loop loop\nsplit loop", {"a": 1})
    assert looping.analyse("word").lemma
    assert looping.split("word") == ["word"]
    long_token = "na" * 500_000 + "ng"
    assert (tagalog.analyse(long_token), tagalog.split(long_token)) == (None, [long_token])
    monkeypatch.setattr("udgraft.text.analyser.transducer.TIMEOUT_SECONDS", 0.2)
    with pytest.raises(InputError, match="line 1: compilation timed out"):
        load_rules("define huge = [ab]* a [ab]{17}")


def test_timeout_repeats_after_a_suppressed_signal(monkeypatch):
    monkeypatch.setattr(transducer, "TIMEOUT_SECONDS", 0.01)

    def run_busy_loop():
        for _ in range(10**9):
            pass

    def suppress_first_timeout():
        with transducer._enforce_timeout():
            with suppress(ValueError):
                run_busy_loop()
            run_busy_loop()

    with pytest.raises(ValueError, match="compilation timed out"):
        suppress_first_timeout()


def test_analyse_command_writes_words_and_conllu(tmp_path):
    table = run_udgraft("analyse", "tagalog", "binili", "xyz").stdout.splitlines()
    assert table == [
        "binili\tbinili\tbili\tVERB\tAspect=Perf|Mood=Ind|Voice=Pass",
        "xyz\txyz\t_\t_\t_",
    ]
    raw = tmp_path / "raw.txt"
    raw.write_text("Kotse ito.\nBumili ng kotseng.\n")
    rules = tmp_path / "my.rules"
    rules.write_text(
        "word bumili=bili -ng=na\ndefine linker = .+ (\\+ \\-):'' ng\nsplit linker if known"
    )
    result = run_udgraft("analyse", rules, "--raw", raw, "-i", raw)
    _, sentence = parse_conllu(result.stdout.splitlines())
    assert [word.lemma for word in sentence.words] == ["bili", "ng", "kotse", "na", "."]
    assert (sentence.rows[2].id, sentence.rows[2].form) == ("3-4", "kotseng")
    assert_input_error(run_udgraft("analyse", "tagalog", "-i", raw, "-o", raw), "also an input")
    assert "not valid UTF-8" in run_udgraft("analyse", rules, "caf\udce9").stderr
    assert_input_error(run_udgraft("analyse", "klingon", "word"), "no such file", "tagalog")


def test_analyse_command_protects_modified_output(tmp_path):
    rules, output = tmp_path / "my.rules", tmp_path / "out.tsv"
    rules.write_text("word mice=mouse")
    arguments = "analyse", rules, "mice", "-o", output
    assert [run_udgraft(*arguments).exit_code for _ in range(2)] == [0, 0]
    output.write_text("corrected")
    assert_input_error(run_udgraft(*arguments), "--overwrite")
    assert output.read_text() == "corrected"
    assert run_udgraft(*arguments, "--overwrite").exit_code == 0
    assert "mouse" in output.read_text()
