"""The size and accuracy of one-language exports, against the model that they come from.

    python benchmarks/export.py MODEL DATA OUT mt wo [--words 3000] [--model-alone]

It scores the even-numbered test sentences, and counts unknown tokens on them and on foreign words.
"""

import argparse
from itertools import accumulate, islice
from pathlib import Path

import torch

import udgraft
from udgraft.io.files import list_files
from udgraft.treebank.catalogue import Catalogue
from udgraft.workflows.export import export_model
from udgraft.workflows.parse import load_predictor_on_device

FOREIGN_TEXT = (
    "Szczepański Þórsdóttir smartphone Чайковский Αθήνα القاهرة ירושלים मुंबई ኢትዮጵያ 서울 東京"
)


def measure_model(directory: Path, gold: dict[str, list[udgraft.Sentence]]) -> None:
    predictor = load_predictor_on_device(directory, torch.device("cpu"), None, "fp32")
    encoder = predictor.model.encoder
    size = sum(path.stat().st_size for path in list_files(directory)) / 1e6
    for code, sentences in gold.items():
        las = udgraft.score(sentences, predictor.parse(sentences, language=code))["LAS"].f1
        forms = [form for sentence in sentences for form in sentence.forms]
        token_ids = encoder.splitter.split_words(forms + FOREIGN_TEXT.split(), language=code).ids
        unknown_count = (token_ids == encoder.tokenizer.unk_token_id).sum()
        print(f"{directory}\t{code}\t{len(forms)}\t{size:.0f}\t{las:.2f}\t{unknown_count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("codes", nargs="+")
    parser.add_argument("--words", type=int, default=3000)
    parser.add_argument("--model-alone", action="store_true", help="Give the export no raw text.")
    options = parser.parse_args()

    catalogue, gold = Catalogue(options.data / "ud"), {}
    for code in options.codes:
        path = catalogue.get_treebanks(catalogue.resolve_language(code))[0].test[0]
        sentences = [*islice(udgraft.read(path), 1, None, 2)]
        totals = accumulate(map(len, sentences))
        gold[code] = sentences[: sum(total <= options.words for total in totals)]
    print("Model\tLanguage\tWords\tMB\tLAS\tUnknown tokens")
    measure_model(options.model, gold)
    for code in options.codes:
        raw = [] if options.model_alone else [options.data / "raw" / f"{code}.txt"]
        test = options.out / f"{code}.conllu"  # The export then ignores its sentences in `raw`.
        udgraft.write(test, gold[code])
        export_model(
            options.model, options.out / code, language_labels=[code], raw=raw, test_paths=[test]
        )
        measure_model(options.out / code, {code: gold[code]})


if __name__ == "__main__":
    main()
