"""Sharded reading and pair tables, with threads as ranks so that many splits can be tested."""

import gzip
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from threading import Barrier

import numpy as np
import pytest

from em.corpora import make_random_corpus
from udgraft.distributed.process_group import ProcessGroup
from udgraft.em.corpus import read_corpus, read_file_shards
from udgraft.em.model import decode_pair
from udgraft.em.pair_table import build_pair_table
from udgraft.errors import InputError
from udgraft.io.files import MAX_COMBINING_MARKS, MAX_LINE_CHARACTERS
from udgraft.runs.recipe import EmSettings
from udgraft.treebank.conllu import format_sentence, read_conllu

SENTENCES = [format_sentence(s).replace("w", "ŵ") for s in make_random_corpus(40, 6)]


def run_on_threads(size, function):
    barrier, values = Barrier(size, timeout=60), [None] * size

    class ThreadProcessGroup(ProcessGroup):
        def all_gather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered_values = values.copy()
            barrier.wait()
            return gathered_values

        def exchange_with_peers(self, value):
            return (
                peer_value
                for rank, peer_value in enumerate(self.all_gather(value))
                if rank != self.rank
            )

        def run_and_gather(self, function):
            return self.all_gather(function())

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, [ThreadProcessGroup(rank, size) for rank in range(size)]))


def read_shards(paths, size):
    return run_on_threads(size, lambda process_group: list(read_file_shards(paths, process_group)))


def add_locations(sentences):
    return [(sentence, sentence.path, sentence.line) for sentence in sentences]


@pytest.mark.parametrize("seed", range(30))
def test_shards_concatenate_to_the_input_files(tmp_path, seed):
    choose_randomly, paths = random.Random(seed).choice, []
    for index in range(choose_randomly([1, 2, 4])):
        text = "".join(
            choose_randomly(["", "", "\ufeff", "\n", " \t\n\n"])
            + sentence.replace("\n", choose_randomly(["\n", "\n", "\r\n", "\r"]))
            for sentence in SENTENCES[: choose_randomly([0, 1, 7, 40])]
        )
        data = choose_randomly([text, text.rstrip()]).encode()
        paths.append(tmp_path / f"{index}{choose_randomly(['.conllu', '.conllu', '.gz'])}")
        paths[-1].write_bytes(gzip.compress(data) if paths[-1].suffix == ".gz" else data)
    expected = add_locations(chain.from_iterable(map(read_conllu, paths)))
    for size in (2, 3, 16):
        assert add_locations(chain(*read_shards(paths, size))) == expected


def test_shards_have_similar_sizes(tmp_path):
    (tmp_path / "in").write_text("".join(SENTENCES), "utf-8")
    assert [len(shard) for shard in read_shards([tmp_path / "in"] * 2, 4)] == pytest.approx(
        [20] * 4, abs=4
    )


@pytest.mark.parametrize("sentence_index", [0, 20, 40])
@pytest.mark.parametrize(
    "invalid_line",
    [
        b"1\tshort",
        b"# \xff",
        b"#" * (MAX_LINE_CHARACTERS + 1),
        b"#e" + b"\xcc\x81" * 2 * MAX_COMBINING_MARKS,
    ],
    ids=["columns", "encoding", "length", "marks"],
)
def test_error_in_any_shard_matches_the_single_rank_error(tmp_path, sentence_index, invalid_line):
    path = tmp_path / "in"
    start, end = (
        "".join(shard).encode()
        for shard in (SENTENCES[:sentence_index], SENTENCES[sentence_index:])
    )
    path.write_bytes(start + invalid_line + b"\n" + end)
    with pytest.raises(InputError) as single_rank:
        list(read_conllu(path))
    with pytest.raises(InputError) as multi_rank:
        read_shards([path], 3)
    assert str(multi_rank.value) == str(single_rank.value)


def test_ranks_with_different_file_sizes_are_rejected(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).write_text("".join(SENTENCES[rank:]), "utf-8")
    with pytest.raises(InputError, match="file sizes differ"):
        run_on_threads(
            2,
            lambda process_group: read_file_shards(
                [tmp_path / str(process_group.rank)], process_group
            ),
        )


@pytest.mark.parametrize("size", [1, 2, 5])
def test_cells_index_their_pairs_and_shared_pairs_are_first(size):
    corpus = read_corpus(make_random_corpus(900, 20, 500), EmSettings(held_out=0), seed=1)
    tables = run_on_threads(
        size, lambda process_group: build_pair_table(corpus, process_group, None)
    )
    actual, used_keys = [], []
    for table in tables:
        used_keys.append(set())
        for batch in table.training_batches:
            right, left = np.tril_indices(batch.heads.shape[1] + 1, -1)
            keys = table.keys[batch.pair_rows].reshape(len(batch.lengths), len(left), -1)
            for group, lane in zip(*np.nonzero(batch.lengths), strict=True):
                sentence_keys = keys[group, right <= batch.lengths[group, lane], lane]
                actual.append(np.transpose(decode_pair(sentence_keys)).tolist())
                used_keys[-1].update(sentence_keys.tolist())
    sentences = [[0, *words.tolist()] for words in np.split(corpus.word_ids, corpus.starts[1:])]
    expected = [
        [[a, b] for index, b in enumerate(words) for a in words[:index]] for words in sentences
    ]
    assert sorted(actual) == sorted(expected)
    shared = {
        key
        for rank, keys in enumerate(used_keys)
        for other in used_keys[:rank]
        for key in keys & other
    }
    for table, keys in zip(tables, used_keys, strict=True):
        assert table.keys.tolist() == sorted(shared) + sorted(keys - shared)
        assert table.shared_count == len(shared)
