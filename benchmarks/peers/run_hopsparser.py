"""hopsparser, with the transformer as its only lexer. It predicts UPOS and trees."""

import yaml
from command import ENCODER, read_sentences, run_driver
from hopsparser import parser

# The encoder and three new LSTM layers share this learning rate, which hopsparser documents for
# 64 epochs. One epoch gives no useful model, at this rate or at ten times it.
LEARNING_RATE, TRAINING_BATCH_SIZE = 3e-5, 8
PARSING_BATCH_SIZE = 32
MODEL_CONFIG = {
    # The mean of all layers would hide the top ones, which learn the most in a short run.
    "lexers": [{"name": "mbert", "type": "bert", "model": ENCODER, "layers": [-4, -3, -2, -1]}],
    "mlp_input": 256,
    "mlp_tag_hidden": 128,
    "mlp_arc_hidden": 512,
    "mlp_lab_hidden": 128,
    "encoder_dropout": 0.1,
    "mlp_dropout": 0.1,
}


def train_model(treebank, model, epochs):
    step_count = epochs * len(read_sentences(treebank)) // TRAINING_BATCH_SIZE
    schedule = {
        "epochs": epochs,
        "batch_size": TRAINING_BATCH_SIZE,
        "max_grad_norm": 1.0,
        "lr": {"base": LEARNING_RATE, "shape": "linear", "warmup_steps": step_count // 10},
    }
    settings = model.with_suffix(".yaml")
    settings.write_text(yaml.safe_dump(MODEL_CONFIG | schedule))
    parser.train(settings, model, treebank, rand_seed=1)


def parse_file(model, source, output):
    parser.parse(model, source, output, batch_size=PARSING_BATCH_SIZE)


if __name__ == "__main__":
    run_driver(train_model, parse_file)
