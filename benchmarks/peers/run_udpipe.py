"""UDPipe 1's tagger and parser: `train TREES DEV MODEL EPOCHS`, or `parse MODEL SOURCE OUTPUT`."""

import sys
from pathlib import Path

from ufal import udpipe

TAGGER_ITERATIONS = 4  # Its dev score is flat after these.


def read_sentences(path):
    reader, sentences = udpipe.InputFormat.newConlluInputFormat(), udpipe.Sentences()
    reader.setText(Path(path).read_text(encoding="utf-8"))
    while reader.nextSentence(sentence := udpipe.Sentence()):
        sentences.push_back(sentence)
    return sentences


def train_model(trees, dev, model, epochs):
    """Train with the manual's defaults, and keep the parser's best of `epochs` on `dev`."""
    options = [f"iterations={count}" for count in (TAGGER_ITERATIONS, epochs)]
    error = udpipe.ProcessingError()
    contents = udpipe.Trainer.train(
        "morphodita_parsito", *map(read_sentences, (trees, dev)), "none", *options, error
    )
    if error.occurred():
        sys.exit(error.message)
    Path(model, "model.udpipe").write_bytes(contents)


def parse_file(model, source, output):
    loaded, default = udpipe.Model.load(f"{model}/model.udpipe"), udpipe.Pipeline.DEFAULT
    pipeline = udpipe.Pipeline(loaded, "conllu", default, default, "conllu")
    text = pipeline.process(Path(source).read_text(encoding="utf-8"))
    Path(output).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    {"train": train_model, "parse": parse_file}[sys.argv[1]](*sys.argv[2:])
