"""What three annotation tools do to a sentence between import and export, after their sources."""

from udgraft.treebank.conllu import format_sentence, parse_conllu
from udgraft.treebank.files import get_comment_key
from udgraft.treebank.sentence import BLANK, has_no_space_after, reconstruct_text


def save_with_arborator(sentence):
    """Sort FEATS and MISC, drop comments without a value, and add a user and a timestamp."""
    sentence = sentence.copy()
    for row in sentence.rows:
        row.feats, row.misc = (
            "|".join(sorted(column.split("|"), key=str.lower)) for column in (row.feats, row.misc)
        )
    comments = [comment for comment in sentence.comments if " = " in comment]
    sentence.comments = [*comments, "# user_id = ana", "# timestamp = 1700000000000"]
    return sentence


def save_with_conllueditor(sentence):
    """Put `sent_id` first, and then a `text` that is rebuilt from the tokens."""
    sentence = sentence.copy()
    others = [c for c in sentence.comments if get_comment_key(c) not in ("sent_id", "text")]
    sentence_id, text = sentence.get_comment("sent_id"), reconstruct_text(sentence).strip()
    sentence.comments = [f"# sent_id = {sentence_id}", f"# text = {text}", *others]
    return sentence


def save_with_inception(sentence):
    """Keep only `sent_id` and the spacing of words, of which DKPro Core's writer makes `text`."""
    sentence = sentence.copy()
    last_word, text = sentence.words[-1], ""
    for row in sentence.rows:
        is_joined = row.is_word and row is not last_word and has_no_space_after(row)
        row.misc = "SpaceAfter=No" if is_joined else BLANK
        text += row.form + ("" if is_joined else " ") if row.is_word else ""
    sentence_id = sentence.get_comment("sent_id")
    sentence.comments = [f"# sent_id = {sentence_id}", f"# text = {text.strip()}"]
    return sentence


def reread_sentences(sentences, path=None):
    """Return `sentences` as a reader sees them in a file, with line numbers."""
    return [*parse_conllu("".join(map(format_sentence, sentences)).splitlines(), path)]


EDITORS = (save_with_arborator, save_with_conllueditor, save_with_inception)
