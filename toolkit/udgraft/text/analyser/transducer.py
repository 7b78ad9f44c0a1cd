"""Compilation and application of pyfoma regular expressions, with time and size limits."""

import heapq
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from udgraft.errors import InputError

MAX_CHARACTERS = 64
MAX_RESULTS = 32
MAX_SEARCH_STEPS = 2_000
MAX_COPIED_STRINGS = 2_000
TIMEOUT_SECONDS = 10.0

# Strings with their costs. Lower is better.
WeightedStrings = dict[str, float]

_ANY = "."
_DOT = r"\."
_OTHER = "\0"  # Represents any character outside the alphabet in the arc tables.
# (input, output, cost, target state), keyed by the first input character, or "" for epsilon.
_Arcs = dict[str, list[tuple[str, str, float, int]]]


def compile_expression(expression: str, defined: dict[str, Any]) -> Any:
    """Return the pyfoma FST for `expression`, or raise `ValueError` if it is invalid."""
    try:
        from pyfoma import FST
    except ImportError:
        raise InputError("pipeline.analyser requires pyfoma: pip install pyfoma") from None
    try:
        with _enforce_timeout():
            return FST.re(expression, defined, {twice})
    except SyntaxError as error:
        # pyfoma's messages for missing operands and operators are uninformative.
        is_uninformative = error.msg.startswith(("You stopped", "Something's"))
        message = "an operator lacks an operand, or is misplaced" if is_uninformative else error.msg
        raise ValueError(f"syntax error in {expression[:60]!r}: {message}") from None
    except (TypeError, AttributeError, LookupError, RecursionError, MemoryError) as error:
        raise ValueError(f"pyfoma cannot compile {expression[:60]!r}: {error!r}") from None


def twice(language: Any) -> Any:  # pyfoma exposes it as `$^twice` under this name.
    """Return an FST that maps each string of the finite `language` to two copies of it."""
    from pyfoma import FST, State

    paths = list(islice(language.words(), MAX_COPIED_STRINGS + 1))
    if len(paths) > MAX_COPIED_STRINGS or _ANY in language.alphabet:
        raise ValueError(f"$^twice takes at most {MAX_COPIED_STRINGS:,} strings, and no '.'")
    copier = FST(alphabet=set(language.alphabet))
    for _, labels in paths:
        symbols = [label[0] for label in labels if label[0]]
        state = copier.initialstate
        for label in [*((symbol,) for symbol in symbols), *(("", symbol) for symbol in symbols)]:
            previous, state = state, State()
            previous.add_transition(state, label)
            copier.states.add(state)
        state.finalweight = 0.0
        copier.finalstates.add(state)
    return copier


@contextmanager
def _enforce_timeout() -> Iterator[None]:
    """Raise `ValueError` after `TIMEOUT_SECONDS` of CPU time, in the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_timeout(*_: object) -> None:
        raise ValueError(f"compilation timed out after {TIMEOUT_SECONDS:g} s; split the expression")

    previous = signal.signal(signal.SIGVTALRM, raise_timeout)
    # The timer repeats, because Python discards exceptions raised in finalizers and gc callbacks.
    signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_SECONDS, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


class Transducer:
    """An FST with bounded lookup. pyfoma's lookup does not terminate on an epsilon cycle."""

    def __init__(self, fst: Any):
        states = [fst.initialstate, *(fst.states - {fst.initialstate})]
        state_ids = {state: index for index, state in enumerate(states)}
        self._alphabet = {_decode_symbol(symbol) for symbol in fst.alphabet - {_ANY}}
        self._final_weights = {state_ids[state]: state.finalweight for state in fst.finalstates}
        self._analysis_arcs = [_index_arcs(state, state_ids, -1, 0) for state in states]
        self._generation_arcs = [_index_arcs(state, state_ids, 0, -1) for state in states]

    def transduce_string(self, text: str, to_lemma: bool) -> WeightedStrings:
        """Return the lowest-cost outputs for `text`: lemmas if `to_lemma`, and forms otherwise."""
        tables = self._analysis_arcs if to_lemma else self._generation_arcs
        results: WeightedStrings = {}
        # Ties go to less remaining input, then to shorter output, so that a cycle starves no path.
        queue = [(0.0, len(text), 0, "", 0)]
        for _ in range(MAX_SEARCH_STEPS):
            if not 0 < len(queue) <= MAX_SEARCH_STEPS or len(results) == MAX_RESULTS:
                break
            weight, remaining, _, output, state = heapq.heappop(queue)
            position = len(text) - remaining
            arcs = tables[state].get("", [])
            if remaining:
                arcs = arcs + tables[state].get(text[position], [])
                if text[position] not in self._alphabet:
                    arcs += tables[state].get(_OTHER, [])
            elif state in self._final_weights:
                total = weight + self._final_weights[state]
                results[output] = min(total, results.get(output, total))
            for read, write, cost, target in arcs:
                if read == _OTHER:
                    read, write = text[position], write.replace(_OTHER, text[position])
                extended = output + write
                if len(extended) <= MAX_CHARACTERS and text.startswith(read, position):
                    entry = (weight + cost, remaining - len(read), len(extended), extended, target)
                    heapq.heappush(queue, entry)
        return results


def _index_arcs(state: Any, state_ids: dict[Any, int], input_tape: int, output_tape: int) -> _Arcs:
    arcs: _Arcs = {}
    for label, transition in state.all_transitions():
        if label[output_tape] == _ANY and len(label) > 1:
            continue  # An arc that outputs any character has infinitely many results.
        read, write = _decode_symbol(label[input_tape]), _decode_symbol(label[output_tape])
        arc = read, write, transition.weight, state_ids[transition.targetstate]
        arcs.setdefault(read[:1], []).append(arc)
    return arcs


def _decode_symbol(symbol: str) -> str:
    return {_ANY: _OTHER, _DOT: "."}.get(symbol, symbol)
