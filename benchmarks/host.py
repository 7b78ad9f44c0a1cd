"""The host's rate in parsing and in tree generation, with an encoder that costs nothing.

The encoder is an embedding lookup, so its rate bounds that of any GPU. The figures are words per
CPU second on one thread, from file to file after a warm-up. BASELINE is the `toolkit` directory of
release 0.1.0, which also trains the model, so that both releases can read it.

    python benchmarks/host.py DATA OUT BASELINE [--memory-words 10000000]
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from functools import wraps
from pathlib import Path

import click

CURRENT = Path(__file__).parents[1] / "toolkit"
TOKENIZER = "google-bert/bert-base-multilingual-cased"
PARSED_TREEBANKS = ("English-EWT", "French-Sequoia", "German-GSD", "Spanish-GSD")
RECIPE = """
data = {{ treebanks = ["English-EWT", "French-Sequoia"], words_per_treebank = 20000, \
dev_words_per_treebank = 100 }}
model = {{ encoder = '{encoder}', arc_size = 16, relation_size = 8, decoder = "eisner", \
distance_bias = true }}
training = {{ epochs = 2, batch_subwords = 600, head_rate = 1e-2, encoder_rate = 1e-2, \
frozen_epochs = 0 }}
dropout = {{ input_mask = 0, layer = 0, layer_output = 0, parser = 0 }}
text = {{ fit_sentences = 500 }}
augment = {{ sentences = 2000, order_weight = 0.4 }}
"""
REPETITION_COUNT = 3
DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)


def run_command(*arguments):
    """Run the CLI in this process without the transformer's layers, and print a JSON record."""
    sys.modules.setdefault("triton", None)  # As the CLI does, before torch is imported.
    from transformers.models.bert import modeling_bert

    from udgraft.cli.main import main
    from udgraft.parser import encoder

    modeling_bert.BertLayer.forward = lambda _, hidden_states, *_args, **_kwargs: hidden_states
    modeling_bert.BertEmbeddings.forward = lambda self, input_ids, **_: self.word_embeddings(
        input_ids
    )
    if hasattr(encoder, "run_last_layer"):
        encoder.run_last_layer = lambda _model, _batch, inputs, indices: inputs[0, indices]
    seconds = []

    def time_calls(owner, name):
        function = getattr(owner, name)

        @wraps(function)
        def call_repeatedly(*args, **kwargs):
            for _ in range(int(os.environ.get("REPETITIONS", REPETITION_COUNT))):
                start = time.process_time()
                result = function(*args, **kwargs)
                seconds.append(time.process_time() - start)
            return result

        setattr(owner, name, call_repeatedly)

    if arguments[0] == "parse":
        from udgraft.workflows import parse

        loader = "load_predictor" if hasattr(parse, "load_predictor") else "open_predictor"
        load, predictors = getattr(parse, loader), []

        def load_once(*args):  # The time to load a model is no part of the rate.
            predictors[:] = predictors or [load(*args)]
            return predictors[0]

        setattr(parse, loader, load_once)
        time_calls(parse, "parse_file")
    elif arguments[0] == "augment":
        try:
            from udgraft.workflows.treebank_stages import TreesStage

            time_calls(TreesStage, "run")
        except ImportError:
            from udgraft.workflows.grow import Grower

            time_calls(Grower, "grow_trees")
    main([*arguments], standalone_mode=False)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": min(seconds, default=0), "peak_bytes": peak_bytes}))


def run_release(toolkit, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(toolkit), "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, __file__, "--run", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def create_models(data, out, baseline):
    from transformers import AutoTokenizer, BertConfig, BertModel

    tokenizer, encoder = AutoTokenizer.from_pretrained(TOKENIZER), out / "encoder"
    tokenizer.save_pretrained(encoder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **shape)
    BertModel(config).save_pretrained(encoder)
    (out / "recipe.toml").write_text(RECIPE.format(encoder=encoder))
    run_release(
        baseline, "train", "--recipe", out / "recipe.toml", "--data", data, "--out", out / "run"
    )
    shutil.copytree(out / "run/model", out / "constrained")
    metadata = json.loads((path := out / "constrained/udgraft.json").read_text("utf-8"))
    metadata["settings"]["ud_constraints"] = True
    path.write_text(json.dumps(metadata, indent=2))


def count_words(path):
    with path.open(encoding="utf-8") as file:
        return sum(line.partition("\t")[0].isdigit() for line in file)


@click.command(help=__doc__)
@click.argument("data", type=DIRECTORY)
@click.argument("out", type=DIRECTORY)
@click.argument("baseline", type=DIRECTORY)
@click.option("--tasks", default="parse,parse text,raw trees,translated trees")
@click.option("--memory-words", default=0, help="Also compare the peak memory on this many words.")
def run_benchmark(data, out, baseline, tasks, memory_words):
    if not (out / "constrained").exists():
        create_models(data, out, baseline)
    paths = [p for name in PARSED_TREEBANKS for p in data.glob(f"ud/UD_{name}/*-test.conllu")]
    source, model = out / "input.conllu", out / "run/model"
    source.write_bytes(text := b"".join(path.read_bytes() for path in paths))
    lines = re.findall(rb"(?m)^# text = (.*\n)", text)
    (text_source := out / "input.txt").write_bytes(b"".join(lines))
    releases = {"baseline": baseline, "current": CURRENT, "constrained": CURRENT}
    for task in filter(None, tasks.split(",")):
        rates = {}
        for name, toolkit in releases.items():
            # The text stages of a release's run directory serve all of its measurements.
            run_directory = out / f"{task.split()[-1]}-{'current' if toolkit == CURRENT else name}"
            run_directory.mkdir(exist_ok=True)
            output, is_constrained = run_directory / "mt.conllu", name == "constrained"
            output.unlink(missing_ok=True)
            arguments = ["parse", out / name if is_constrained else model, "-o", output]
            arguments.append(text_source if task == "parse text" else source)
            if task.endswith("trees"):
                arguments = ["augment", "--langs=mt", "--data", data, "--teacher", model]
                arguments += ["--recipe", out / "recipe.toml", "--out", run_directory, "--ranks=1"]
                arguments += ["--set=augment.projection_weight=0"] * (task == "raw trees")
                arguments += ["--set=model.ud_constraints=true"] * is_constrained
            seconds = run_release(toolkit, *arguments)["seconds"]
            rates[name] = count_words(output) / seconds
        cells = (f"{n} {rate:,.0f} ({rate / rates['baseline']:.2f}x)" for n, rate in rates.items())
        print(f"{task}, {count_words(output):,} words: {', '.join(cells)}", flush=True)
    for word_count in (memory_words // 10, memory_words) if memory_words else ():
        with (large := out / "large.conllu").open("wb") as file:
            file.writelines([text] * -(-word_count // count_words(source)))
        arguments = ["parse", out / "constrained", large, "-o", os.devnull]
        peak_bytes = run_release(CURRENT, *arguments, REPETITIONS="1")["peak_bytes"]
        print(f"{word_count:,} words: {peak_bytes / 2**20:,.0f} MiB at the peak", flush=True)
        large.unlink()


if __name__ == "__main__":
    run_command(*sys.argv[2:]) if sys.argv[1:2] == ["--run"] else run_benchmark()
