import pytest

from support import INPUTS, assert_input_error, make_sentence, run_udgraft
from udgraft.treebank.conllu import read_conllu, write_conllu


@pytest.fixture
def treebank(tmp_path):
    """Return a file of 50 sentences whose forms are the document and sentence indices."""
    sentences = [make_sentence(f"{number // 7} {number}", [0, 1]) for number in range(50)]
    for sentence in sentences[::7]:
        sentence.comments.append(f"# newdoc id = {sentence.forms[0]}")
    path = tmp_path / "xx_toy-ud-test.conllu"
    write_conllu(path, sentences)
    return path


def run_split(treebank, out, *options):
    """Run `treebank split`, and return the sentence indices in each output file."""
    result = run_udgraft("treebank", "split", treebank, "--out", out, *options)
    assert result.exit_code == 0, result.output
    return {
        str(path.relative_to(out)): [int(sentence.forms[1]) for sentence in read_conllu(path)]
        for path in out.rglob("*.conllu")
    }


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ([], {"train": 40, "dev": 5, "test": 5}),
        (["--ratios", "0.7,0.3"], {"train": 35, "test": 15}),
        (["--ratios", "1000,1,1"], {"train": 48, "dev": 1, "test": 1}),
        (["--ratios", "1,1,1000"], {"train": 1, "dev": 1, "test": 48}),
        (["--counts", "29,rest,7"], {"train": 29, "dev": 14, "test": 7}),
        (["--counts", "1,49"], {"train": 1, "test": 49}),
    ],
)
def test_splits_partition_sentences_in_requested_sizes(treebank, tmp_path, options, sizes):
    splits = run_split(treebank, tmp_path / "out", *options)
    expected = {f"xx_toy-ud-{split}.conllu": size for split, size in sizes.items()}
    assert {name: len(numbers) for name, numbers in splits.items()} == expected
    assert sorted(number for numbers in splits.values() for number in numbers) == list(range(50))
    assert all(numbers == sorted(numbers) for numbers in splits.values())


def test_sentences_of_several_files_keep_their_bytes(tmp_path):
    def read_blocks(paths):
        return sorted(
            block for path in paths for block in path.read_bytes().split(b"\n\n") if block
        )

    inputs = [INPUTS / f"{name}.conllu" for name in ("comments_and_misc", "empty_nodes")]
    assert run_udgraft("treebank", "split", *inputs, "--out", tmp_path).exit_code == 0
    assert read_blocks(tmp_path.iterdir()) == read_blocks(inputs)


def test_seed_determines_split(treebank, tmp_path):
    first, repeated, other = (
        run_split(treebank, tmp_path / str(run), "--seed", seed)
        for run, seed in enumerate([1, 1, 2])
    )
    assert first == repeated != other


def test_each_sentence_is_tested_in_one_fold_and_trained_on_in_the_others(treebank, tmp_path):
    splits = run_split(treebank, tmp_path / "out", "--folds", 4, "--name", "toy")
    tested = []
    for fold in range(1, 5):
        train, test = (splits[f"fold-{fold}/toy-{split}.conllu"] for split in ("train", "test"))
        assert sorted(train + test) == list(range(50))
        assert len(test) in (12, 13)
        tested += test
    assert sorted(tested) == list(range(50))


@pytest.mark.parametrize("seed", range(5))
def test_by_document_keeps_each_document_in_one_split(treebank, tmp_path, seed):
    splits = run_split(treebank, tmp_path / "out", "--by-document", "--seed", seed)
    documents = [{number // 7 for number in numbers} for numbers in splits.values()]
    assert len(documents) == 3
    assert all(documents)
    assert sorted(document for split in documents for document in split) == list(range(8))


def test_split_is_idempotent_and_replaced_only_with_overwrite(treebank, tmp_path):
    out = tmp_path / "out"
    first = run_split(treebank, out)
    (out / "xx_toy-ud-train.conllu").unlink()
    result = run_udgraft("treebank", "split", treebank, "--out", out, "--seed", 1)
    assert "exists with other contents" in result.stderr
    assert len(list(out.iterdir())) == 2
    assert run_split(treebank, out) == first
    assert run_split(treebank, out, "--seed", 1, "--overwrite") != first


@pytest.mark.parametrize("options", [[], ["--folds", 3], ["--by-document"]])
def test_synthetic_sentences_go_only_to_train(treebank, tmp_path, options):
    sentences = list(read_conllu(treebank))
    for sentence in sentences[::2]:
        sentence.comments.append("# synthetic = graft")
    write_conllu(treebank, sentences)
    for name, indices in run_split(treebank, tmp_path / "out", *options).items():
        expected = list(range(0, 50, 2)) if "train" in name else []
        assert [index for index in indices if index % 2 == 0] == expected


def test_morphs_of_held_out_sentences_are_not_in_train(treebank, tmp_path):
    sentences = []
    for index in range(10):
        original, morph = make_sentence(f"gold {index}"), make_sentence(f"morph {index + 100}")
        original.comments = [f"# sent_id = s{index}"]
        morph.comments = ["# synthetic = morph", f"# morph_of = s{index}"]
        sentences += [original, morph]
    write_conllu(treebank, sentences)
    train = run_split(treebank, tmp_path / "out")["xx_toy-ud-train.conllu"]
    assert len(train) == 16
    assert train[1::2] == [index + 100 for index in train[::2]]


def test_fully_synthetic_file_is_rejected(treebank, tmp_path):
    treebank.write_text("# synthetic = graft\n1\ta\t_\t_\t_\t_\t0\troot\t_\t_\n\n" * 5)
    result = run_udgraft("treebank", "split", treebank, "--out", tmp_path / "out")
    assert_input_error(result, "every sentence has a '# synthetic' comment")


def test_the_input_is_never_overwritten(treebank, tmp_path):
    before = treebank.read_bytes()
    assert (
        "is also an input" in run_udgraft("treebank", "split", treebank, "--out", tmp_path).stderr
    )
    assert list(tmp_path.iterdir()) == [treebank]
    assert treebank.read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ratios", "80;20"], "not a list like"),
        (["--ratios", "100"], "two sizes"),
        (["--ratios", "9,0,1"], "above 0"),
        (["--ratios", "nan,1"], "above 0"),
        (["--ratios", "inf,1"], "above 0"),
        (["--counts", "10,10"], "add up to 20, but there are 50"),
        (["--counts", "50,rest"], "leave no rest"),
        (["--counts", "rest,rest"], "only one count"),
        (["--folds", 1], "at least 2"),
        (["--folds", 51], "50 gold sentences cannot fill 51 splits"),
        (["--folds", 9, "--by-document"], "8 gold documents cannot fill 9 splits"),
        (["--folds", 2, "--ratios", "1,1"], "only one of"),
        (["--name", "../up"], "put directories in --out"),
        ([INPUTS / "empty.txt"], "no sentences"),
        ([INPUTS / "empty_nodes.conllu"] * 2, "named twice"),
        ([INPUTS / "wrong_column_count.conllu"], "line 10"),
    ],
)
def test_invalid_options_are_rejected_without_output(treebank, tmp_path, options, message):
    result = run_udgraft("treebank", "split", treebank, "--out", tmp_path / "out", *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not (tmp_path / "out").exists()
