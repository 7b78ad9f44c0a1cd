"""spaCy's CPU pipeline: `train TREES DEV MODEL EPOCHS`, or `parse MODEL SOURCE OUTPUT`."""

import sys
from pathlib import Path

import spacy
from spacy.tokens import Doc

COMPONENTS = ["morphologizer", "trainable_lemmatizer", "parser"]
BATCH_SENTENCES = 256


def train_model(trees, dev, model, epochs):
    """Train the generated "efficiency" configuration on gold words, and keep the best on `dev`."""
    from spacy.cli.init_config import init_config
    from spacy.cli.train import train
    from spacy.tokens import DocBin
    from spacy.training.converters import conllu_to_docs

    overrides = {"training.max_epochs": int(epochs)}
    for split, path in (("train", trees), ("dev", dev)):
        documents = conllu_to_docs(Path(path).read_text(encoding="utf-8"), n_sents=1, no_print=True)
        DocBin(docs=documents).to_disk(corpus := f"{model}/{split}.spacy")
        overrides |= {f"paths.{split}": corpus, f"corpora.{split}.gold_preproc": True}
    init_config(lang="xx", pipeline=COMPONENTS).to_disk(config := f"{model}/config.cfg")
    train(config, model, overrides=overrides)


def parse_file(model, source, output):
    pipeline = spacy.load(f"{model}/model-best")

    def read_documents():
        for block in Path(source).read_text(encoding="utf-8").strip("\n").split("\n\n"):
            rows = [line.split("\t") for line in block.split("\n")]
            words = [row for row in rows if row[0].isdecimal()]
            starts = [index == 0 for index in range(len(words))]
            yield (
                Doc(pipeline.vocab, [word[1] for word in words], sent_starts=starts),
                (rows, words),
            )

    parsed = pipeline.pipe(read_documents(), as_tuples=True, batch_size=BATCH_SENTENCES)
    with Path(output).open("w", encoding="utf-8") as file:
        for document, (rows, words) in parsed:
            root_id = None
            for token, word in zip(document, words, strict=True):
                head, relation = str(token.head.i + 1), token.dep_
                if head == word[0]:  # spaCy may leave several roots in a sentence.
                    head, relation = (root_id, "dep") if root_id else ("0", "root")
                    root_id = root_id or word[0]
                feats = str(token.morph) or "_"
                word[2:8] = token.lemma_ or "_", token.pos_ or "_", "_", feats, head, relation
            file.write("".join("\t".join(row) + "\n" for row in rows) + "\n")


if __name__ == "__main__":
    {"train": train_model, "parse": parse_file}[sys.argv[1]](*sys.argv[2:])
