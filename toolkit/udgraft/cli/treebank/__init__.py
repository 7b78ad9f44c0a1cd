"""The `udgraft treebank` command group."""

import click

from udgraft.cli.treebank import editing, export, inspection


@click.group(
    "treebank",
    commands=[
        editing.morph_sentences,
        editing.retag_corpus,
        editing.sample_sentences,
        editing.separate_paragraphs,
        editing.split_treebank,
        export.export_release,
        inspection.check_treebanks,
        inspection.measure_agreement,
        inspection.show_statistics,
        inspection.show_trees,
    ],
)
def dispatch_treebank_command() -> None:
    """Split, describe, check, draw, convert and export CoNLL-U files.

    \b
    Example:
      udgraft treebank stats br_keb-ud-test.conllu
    """
