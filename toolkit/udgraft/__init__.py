"""Dependency parsers for languages that have no treebank."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from udgraft.api import Parser, load, read, score, to_token_list, write
    from udgraft.errors import InputError
    from udgraft.treebank.sentence import Sentence

__all__ = ["InputError", "Parser", "Sentence", "load", "read", "score", "to_token_list", "write"]


def __getattr__(name: str) -> object:
    """Import the API on first use, which keeps the CLI's start-up fast."""
    if name in __all__:
        return getattr(import_module("udgraft.api"), name)
    raise AttributeError(f"module 'udgraft' has no attribute {name!r}")
