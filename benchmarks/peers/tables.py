"""Print the result tables. Ratios compare only runs of equal input size and core count."""

NOTES = """\
SuPar predicts only trees, and hopsparser only UPOS and trees, which favours them.
Stanza's tagger trains for one epoch on a frozen encoder, and its lemmatiser is a dictionary,
which favours it too. It runs mBERT twice, to tag and to parse.
udgraft trains in bf16 where the CPU has it. Like Stanza, it freezes the word embeddings.
The peers' epochs are fixed, and udgraft's are counted up until its dev LAS is as high.
hopsparser needs many epochs, so its one shows only what each costs.
supar+bf16 is SuPar inside torch's autocast, for which it has no option of its own."""
METRICS = ("UPOS", "UFeats", "Lemmas", "LAS")
UNPREDICTED = {"supar": METRICS[:3], "hopsparser": METRICS[1:3]}


def print_training(results):
    print("\nTraining on French-Sequoia, and dev scores")
    rows = []
    for result in results:
        reference_times = [
            udgraft_result["wall"]
            for udgraft_result in results
            if udgraft_result["system"] == "udgraft" != result["system"]
            and udgraft_result["cores"] == result["cores"]
            and udgraft_result["LAS"] >= result["LAS"]
        ]
        rows.append(
            [result["system"], result["epochs"], *_format_cells(result, reference_times, False)]
        )
    _print_table(["system", "epochs", "cores", "wall s", "CPU s", *METRICS, "ratio"], rows)
    print("ratio: the peer's wall time over that of udgraft's shortest run with at least its LAS")
    print(NOTES)


def print_parsing(results):
    print("\nParsing pooled dev sets, file to file, with the French models")
    rows = []
    for result in results:
        reference_times = [
            peer["wall"]
            for peer in results
            if result["system"] == "udgraft" != peer["system"]
            and (peer["cores"], peer["words"]) == (result["cores"], result["words"])
        ]
        name, words = f"{result['system']} {result['precision']}", result["words"]
        rows.append(
            [
                name,
                words,
                round(words / result["wall"]),
                *_format_cells(result, reference_times, True),
            ]
        )
    _print_table(
        ["system", "words", "words/s", "cores", "wall s", "CPU s", *METRICS, "ratio"], rows
    )
    print("ratio: the fastest peer's wall time over udgraft's")
    print(NOTES)


def _format_cells(result, reference_times, is_udgraft):
    ratio = (
        f"{(min(reference_times) / result['wall']) ** (1 if is_udgraft else -1):.2f}x"
        if reference_times
        else "-"
    )
    times = (f"{result[key]:.1f}" for key in ("wall", "cpu"))
    return [result["cores"], *times, *(_format_score(result, key) for key in METRICS), ratio]


def _format_score(result, key):
    return (
        "-" if key in UNPREDICTED.get(result["system"].split("+")[0], ()) else f"{result[key]:.2f}"
    )


def _print_table(header, rows):
    for name, *cells in [header, *rows]:
        print(f"{name:18}" + "".join(f"{cell:>9}" for cell in cells))
