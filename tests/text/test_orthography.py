"""The default rules in many scripts, and profiles. The sentences are model-written."""

import random
from io import StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import INPUTS
from text.test_segmenters import assert_lossless
from udgraft.runs.recipe import PipelineSettings
from udgraft.text.orthography import Orthography, describe_orthography
from udgraft.text.orthography_training import train_orthography, update_orthography
from udgraft.text.pipeline import Pipeline
from udgraft.text.tokenization import build_sentence, find_token_spans

CASES = INPUTS / "orthography"


def read_case(name):
    return (CASES / f"{name}.txt").read_text("utf-8")


def segment_text(text, orthography=None, pipeline=None):
    """Return the tokens of `text` with spaces between them, and `‖` between sentences."""
    pipeline = (pipeline or Pipeline()).with_orthography("", orthography or Orthography())
    sentences = [*pipeline.segment_text(StringIO(text), "paragraphs")]
    assert_lossless(text, sentences)
    return " ‖ ".join(" ".join(sentence.forms) for sentence in sentences)


def generate_lines(words, template="{}.", count=60):
    generator = random.Random(1)
    texts = (" ".join(generator.choices(words.split(), k=7)) for _ in range(count))
    return [template.format(text[0].upper() + text[1:]) for text in texts]


def make_gold(text, tokens):
    return build_sentence(text, find_token_spans(tokens.split(), text))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "typed_full_stop",
            "Աղջիկը գիրք է կարդում : ‖ Տղան ժամը 8:30-ին դպրոց գնաց : ‖ Մայրը տանն է :",
        ),
        (
            "note_after_stop",
            "Íbúar eyjunnar eru fáir . [ 1 ] ‖ Flestir búa við ströndina . [ 2 ] [ 3 ] ‖ "
            "Veturinn er langur .",
        ),
        ("unspaced_end", "लड़का घर गया । ‖ माँ ने खाना बनाया । ‖ सब सो गए ।"),
        ("bidi_after_stop", "من کتاب را خواندم . ‖ او به خانه رفت . ‖ ما خوابیدیم ."),
        ("comma_ends_sentence", "သူ ငါး ၊ ဆန် ၊ ဆီ ဝယ်သည် ။ ‖ မိုး ရွာသည် ။"),
        ("script_mark_in_word", "Ինչո՞ւ ուշացար ։ ‖ Գնա՛նք տուն ։"),
        ("colon_in_word", "Ó:nen wahatorá:te ne rón:kwe . ‖ Niá:wen kó:wa ."),
        ("zwsp_words", "ខ្ញុំ ទៅ ផ្សារ ។ ‖ គាត់ អាន សៀវភៅ ។"),
        ("tsheg_token", "ང་ ཁྲོམ་ ལ་ འགྲོ ། ‖ ཁོ་ ནང་ ལ་ ཡོད །"),
    ],
)
def test_default_rules_segment_the_case_files(name, expected, caplog):
    assert segment_text(read_case(name)) == expected
    assert ("syllables" in caplog.text) == (name == "tsheg_token")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ውሻው በላ፡፡እናቱ ጠጣች:: ሄደ።", "ውሻው በላ ፡፡ ‖ እናቱ ጠጣች :: ‖ ሄደ ።"),
        ("वह आया|वह दु:खी था | बस॥१॥ फिर", "वह आया | ‖ वह दु:खी था | ‖ बस ॥ १ ॥ ‖ फिर"),
        ("সে এল৷ আমি যাই৷", "সে এল ৷ ‖ আমি যাই ৷"),
        ("وہ آیا ہے- ہم گئے۔تم کون ہو؟", "وہ آیا ہے - ‖ ہم گئے ۔ ‖ تم کون ہو ؟"),
        ("Նա ասաց. Արի տուն: Ես եկա:", "Նա ասաց . Արի տուն : ‖ Ես եկա :"),
        ("She said: Come. A | B; C", "She said : Come . ‖ A | B ; C"),
        ('צה"ל אמר "שלום". מס׳ 5', 'צה"ל אמר " שלום " . ‖ מס׳ 5'),
        ("It rained.Then it stopped!So we left.", "It rained . ‖ Then it stopped ! ‖ So we left ."),
        ("Use java.util.List or Prof.Hill's", "Use java . util . List or Prof . Hill's"),
        ("It fell.¹² It rose.* Good! 😀 Yes.", "It fell . ¹² ‖ It rose . * ‖ Good ! 😀 ‖ Yes ."),
        ("Towns, e.g. Paris, at 5 p.m. Then no.", "Towns , e.g. Paris , at 5 p.m. ‖ Then no ."),
        ("EU:n NIÁ:WEN Note:This o‘zbek", "EU:n NIÁ:WEN Note : This o‘zbek"),
        ("\u202bאני בא.\u202c \u200f \u2067הוא\u2069 \u200b", "אני בא . ‖ הוא"),
        ("അവന്\u200d വന്നു. ۝\u0600١", "അവന്\u200d വന്നു . ‖ ۝\u0600١"),
        ("او رفت.\u200c ما ماندیم.", "او رفت .\u200c ‖ ما ماندیم ."),
        ("Он пришёл.\u200eОна ушла.", "Он пришёл .\u200e ‖ Она ушла ."),
        ("Он сказал «иди».Она ушла.", "Он сказал « иди » . ‖ Она ушла ."),
        ("He said “go.”She went.", "He said “ go . ” ‖ She went ."),
        ("ეს სახლია.ის კითხულობს.", "ეს სახლია . ‖ ის კითხულობს ."),
        ("나는 간다.그는 온다.", "나는 간다 . ‖ 그는 온다 ."),
        ("ᱱᱚᱣᱟ ᱚᱲᱟᱜ | ᱦᱮᱸ |", "ᱱᱚᱣᱟ ᱚᱲᱟᱜ | ‖ ᱦᱮᱸ |"),
        ("Ta˥ ko꜖ ꜜba.", "Ta˥ ko꜖ ꜜba ."),
        ("ང་འགྲོ། །ཁོ་ཡོད༎", "ང་ འགྲོ ། ། ‖ ཁོ་ ཡོད ༎"),
    ],
)
def test_default_rules_generalize_to_other_scripts(text, expected):
    assert segment_text(text) == expected


def test_zero_width_space_does_not_end_a_thai_sentence():
    pytest.importorskip("pythainlp")
    words = ["ผม", "ชอบ", "แมว"] * 4
    assert segment_text("\u200b".join(words)) == " ".join(words)


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (
            "ne t+ma p+ta ha+ki m+te waki x+ka tsi",
            read_case("sign_as_letter"),
            "Ne t+ri p+kaniu m+k+ tsie . ‖ Ik+ p+tixuawe .",
        ),
        (
            "ri keb' jun uwi' che ruk' b'e nim",
            read_case("edge_apostrophe"),
            "Xkil ri tz'i' ri ixoq . ‖ E k'o oxib' ak'alab' pa ri ja .",
        ),
        ("ri kebꞌ jun uwiꞌ che rukꞌ", "Ri ja’ ‘nim laj’ ri.", "Ri ja’ ‘ nim laj ’ ri ."),
        ("ko 'ene fale 'i he 'aho", "'Oku 'alu 'a Sione.", "'Oku 'alu 'a Sione ."),
        (
            "ge !gû |am khoe n!ao ra ti!nâ ||ae ai||na g|ui",
            "Ti n!ore !ao! Khoe |gam ||ga.",
            "Ti n!ore !ao ! ‖ Khoe |gam ||ga .",
        ),
        ("ons het 'n huis met die tuin", "Dis 'n 'boek' nou.", "Dis 'n ' boek ' nou ."),
        (
            "il-ktieb il-kelb il-mara tal-kelb tal-mara tal-ktieb ktieb kelb mara u ta'",
            'Il-belt ta’ tal-"Re" e-mail.',
            'Il- belt ta’ tal- " Re " e-mail .',
        ),
        ("o'r i'r mae'r yna'r o i mae yna", "Dyma'r ci.", "Dyma 'r ci ."),
        ("Ali'nin Can'ın Ece'nin Ege'nin Ali Can Ece Ege ev", "Oya'nin evi", "Oya'nin evi"),
        ("he/she and/or in/out he she and or in out", "up/down", "up / down"),
        ("he said 'go' to 'them' or 'us' go them us", "'Run' now", "' Run ' now"),
        ("@ann #rain @bob #sun @cy #fog it is", "@dee #ice", "@ dee # ice"),
    ],
)
def test_profile_is_trained_on_raw_text(words, text, expected):
    assert segment_text(text, train_orthography(generate_lines(words))) == expected


def test_ordinals_and_abbreviations_continue_a_sentence():
    lines = ["Ablam 3. katta oturur, bkz. sayfa 4.", "Köyde 5. sınıf yok, bkz. 7 numara."] * 3
    lines += [f"Dün Av. {name} geldi." for name in ("Ali", "Ece", "Oya")]
    orthography = train_orthography(lines)
    assert segment_text(read_case("stop_inside_sentence"), orthography) == (
        "Dedem 2. Dünya Savaşı sırasında doğdu . ‖ Köyde büyüdü ."
    )
    assert segment_text("Yaşı 12. Köyde bkz. 9 Dr. Ak ve Av. Can bkz. Ek bir.", orthography) == (
        "Yaşı 12 . ‖ Köyde bkz . 9 Dr. Ak ve Av . Can bkz . ‖ Ek bir ."
    )
    assert "Abbreviations: bkz. av." in describe_orthography(orthography)


def test_sentence_final_verb_is_not_an_abbreviation():
    sentences = generate_lines("ev su yol dağ göl", "{} idi.", 400)
    paragraphs = [" ".join(sentences[start : start + 8]) for start in range(0, 400, 8)]
    assert (
        not train_orthography(sentences).abbreviations + train_orthography(paragraphs).abbreviations
    )


def test_terminator_is_trained_on_line_ends():
    orthography = train_orthography(generate_lines("ka mi to ra", "{} /"))
    assert segment_text("Ka mi / To ra /", orthography) == "Ka mi / ‖ To ra /"


def test_settings_add_and_forbid_letters():
    pipeline = Pipeline(PipelineSettings(letters="’!"))
    assert segment_text(read_case("letters"), pipeline=pipeline) == (
        "Il-ktieb ta' Marija . ‖ Ri ak'wal xuk'ul ri ja' . ‖ 'Oku 'alu 'a Sione . ‖ "
        "wa'kathonhá:ren ngaya = ma n!ore"
    )
    pipeline = Pipeline(PipelineSettings(letters={"Huichol": "+"}, non_letters="-:"))
    assert segment_text("t+ri a-b kó:wa", pipeline=pipeline) == "t + ri a - b kó : wa"
    assert segment_text("t+ri", pipeline=pipeline.with_language("hch")) == "t+ri"


def test_gold_tokens_add_and_remove_conventions():
    gold = [
        make_gold("Ne t+ri, ta' d'ar 2. Mai uml. tsie.", "Ne t+ri , ta' d' ar 2. Mai uml. tsie ."),
        *[make_gold("ka=ma", "ka = ma")] * 5,
    ]
    orthography = update_orthography(Orthography(medial="="), gold)
    assert segment_text("P+ka ta' ja' d'an 3. Juni uml. 5 ka=ra.", orthography) == (
        "P+ka ta' ja ' d' an 3. Juni uml. 5 ka = ra ."
    )


def test_long_input_without_a_profile_gets_one_from_its_start():
    lines = generate_lines("ne t+ma p+ta ha+ki m+te waki", count=100)
    for count, expected in (100, ["Ik+", "."]), (3, ["Ik", "+", "."]):
        sentences = Pipeline().segment_text(StringIO("\n".join([*lines[:count], "Ik+."])))
        assert [*sentences][-1].forms == expected


PIECES = [*"aB1 .!'’ʼ+:-|[]\n\u200b\u200f\u200d\u0301աው་।", "d'", "a+b", " 'a ", "2. a"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@given(TEXTS, st.sampled_from(["", "+'", "!:-"]), st.sampled_from(["", "'", "-ʼ."]))
def test_any_profile_segments_losslessly(text, letters, non_letters):
    lines = text.split("\n") * 3
    gold = [make_gold(line, line) for line in lines if line.strip().isprintable() and line.strip()]
    orthography = train_orthography(lines, gold).override_letters(letters, non_letters)
    segment_text(text, orthography.merge(Orthography(proclitics=("d'",), enclitics=("'a",))))
