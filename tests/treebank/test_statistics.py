import json
import random
import shutil
from dataclasses import asdict

from udapi.core.document import Document

from support import INPUTS, assert_input_error, make_sentence, run_udgraft
from udgraft.treebank.conllu import format_sentence, read_conllu
from udgraft.treebank.statistics import TreebankCounts


def compute_statistics(sentences):
    return TreebankCounts.from_sentences(sentences).compute_statistics()


def read_statistics(name):
    return compute_statistics(read_conllu(INPUTS / f"{name}.conllu"))


def test_words_tokens_and_empty_nodes_are_counted_separately():
    statistics = read_statistics("multiword_tokens")
    assert (
        statistics.sentences,
        statistics.words,
        statistics.tokens,
        statistics.multiword_tokens,
    ) == (3, 18, 13, 4)
    assert (
        statistics.shortest_sentence,
        statistics.mean_sentence_length,
        statistics.longest_sentence,
    ) == (
        4,
        6,
        9,
    )
    assert (statistics.upos["VERB"], statistics.relations["case"]) == (3, 2)
    statistics = read_statistics("empty_nodes")
    assert (statistics.words, statistics.tokens, statistics.empty_nodes) == (11, 11, 3)


def test_missing_annotation_is_not_a_label():
    statistics = read_statistics("partial_annotation")
    assert statistics.missing == {
        "LEMMA": 3,
        "UPOS": 3,
        "XPOS": 14,
        "FEATS": 14,
        "HEAD": 3,
        "DEPREL": 6,
    }
    assert "_" not in statistics.upos | statistics.relations


def test_arc_statistics_count_only_valid_trees():
    crossing, chain, cycle = [3, 4, 0, 3], [0, 1], [2, 1]
    statistics = compute_statistics(
        make_sentence("w " * len(heads), heads) for heads in (crossing, chain, cycle)
    )
    assert (statistics.trees, statistics.non_projective_trees) == (2, 1)
    assert (statistics.mean_arc_length, statistics.head_first_percent) == (1.5, 50)


def test_json_is_keyed_by_file_with_null_for_undefined_values():
    empty, full = INPUTS / "empty.txt", INPUTS / "empty_nodes.conllu"
    statistics = json.loads(run_udgraft("treebank", "stats", "--json", empty, full).stdout)
    assert statistics[str(empty)]["mean_sentence_length"] is None
    assert statistics[str(full)]["words"] == 11


def test_table_is_not_truncated_and_ignores_markup(tmp_path):
    names = [f"[bold]:smile:treebank-number-{number}.conllu" for number in range(6)]
    for name in names:
        shutil.copy(INPUTS / "multiword_tokens.conllu", tmp_path / name)
    first = tmp_path / names[0]
    first.write_text(first.read_text().replace("iobj", "[/red]"))
    table = run_udgraft("treebank", "stats", *(tmp_path / name for name in names)).stdout
    rows = [row.split() for row in table.splitlines()]
    assert rows[0] == names
    assert ["[/red]", "1", *["0"] * 5] in rows


def test_arcs_are_counted_by_length_direction_and_crossing():
    sentence = make_sentence("w " * 8, [3, 4, 0, 3, 3, 3, 3, 1])
    for word in sentence.words:
        word.deprel = "obj" if word.head == 3 else "nmod"
    statistics = compute_statistics([sentence])
    assert list(statistics.arc_lengths.values()) == [1, 3, 1, 1, 0, 1, 0, 0]
    assert statistics.head_first_percent_by_relation == {"obj": 80, "nmod": 50}
    assert (statistics.non_projective_arcs, statistics.non_projective_trees_percent) == (2, 100)


def test_non_projective_arcs_agree_with_udapi():
    generator, trees = random.Random(0), []
    for size in list(range(1, 13)) * 20:
        order = generator.sample(range(1, size + 1), size)
        head_by_word = {word: generator.choice(order[:i] or [0]) for i, word in enumerate(order)}
        trees.append(make_sentence("w " * size, [head_by_word[word] for word in sorted(order)]))
    document = Document()
    document.from_conllu_string("".join(map(format_sentence, trees)))
    expected = [sum(n.is_nonprojective() for n in tree.descendants) for tree in document.trees]
    assert [compute_statistics([tree]).non_projective_arcs for tree in trees] == expected


def test_directory_gives_ordered_splits_and_total(tmp_path):
    names = {"train": "multiword_tokens", "dev": "empty_nodes", "test": "partial_annotation"}
    files = [tmp_path / f"xx-ud-{split}.conllu" for split in names]
    for file, name in zip(files, names.values(), strict=True):
        shutil.copy(INPUTS / f"{name}.conllu", file)
    statistics = json.loads(run_udgraft("treebank", "stats", "--json", tmp_path).stdout)
    assert list(statistics) == [*map(str, files), str(tmp_path)]
    total = asdict(compute_statistics(sentence for file in files for sentence in read_conllu(file)))
    assert statistics[str(tmp_path)] == total
    statistics = json.loads(
        run_udgraft("treebank", "stats", "--json", "--total", *files, files[0]).stdout
    )
    assert statistics["(total)"] == total
    (tmp_path / "empty").mkdir()
    assert_input_error(
        run_udgraft("treebank", "stats", tmp_path / "empty"), "contains no .conllu files"
    )


def test_thai_tud_statistics_match_its_paper(real_data):
    directory = real_data / "ud/UD_Thai-TUD"
    *splits, total = json.loads(
        run_udgraft("treebank", "stats", "--json", directory).stdout
    ).values()
    assert [split["relations"]["root"] for split in splits] == [2902, 362, 363]
    assert round(total["mean_arc_length"], 2) == 2.48
    assert round(total["non_projective_arcs_percent"], 2) == 0.07
