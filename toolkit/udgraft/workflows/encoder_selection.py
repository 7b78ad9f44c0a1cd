"""`model.encoder = "auto"`: selecting an encoder for a language from its raw text alone.

A subword vocabulary is fitted to the pretraining text, so the one that encodes a language in the
fewest bits belongs to the encoder that has seen most of it. No model is trained or even loaded.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from math import log2
from pathlib import Path

from tokenizers import Tokenizer

from udgraft.data.directory import find_encoder
from udgraft.errors import InputError
from udgraft.io.logging import logger
from udgraft.text.filtering import LeakFilter
from udgraft.text.pretokenized import read_text_lines
from udgraft.text.tokenization import tokenize_line
from udgraft.treebank.sentence import has_letters

MAX_SAMPLE_LINES, MAX_LINE_CHARACTERS = 3000, 1000
TOKENIZER_FILE = "tokenizer.json"


def select_encoder(
    candidates: Sequence[str],
    language_name: str,
    raw_text: Path,
    held_out: Iterable[Path],
    data_directory: Path,
) -> str:
    """Return the first of the `candidates` with the fewest bits per word of `raw_text`."""
    lines = (line[:MAX_LINE_CHARACTERS] for line in read_text_lines(raw_text) if line.strip())
    sample = islice(LeakFilter.from_files(held_out).remove_leaks(lines), MAX_SAMPLE_LINES)
    forms = (form for line in sample for form in tokenize_line(line).forms)
    counts = Counter(form for form in forms if has_letters(form))
    code_lengths = {
        name: compute_code_length(_load_tokenizer(name, data_directory), counts)
        for name in candidates
    }
    selected = min(code_lengths, key=code_lengths.__getitem__)
    summary = ", ".join(f"{value:.1f} in {name}" for name, value in code_lengths.items())
    logger.info("%s: selected the encoder %s. Bits per word: %s.", language_name, selected, summary)
    return selected


def compute_code_length(tokenizer: Tokenizer, word_counts: Counter[str]) -> float:
    """Return the mean bits per word, at log2(vocabulary size) for each subword.

    A word with an unknown token counts as one subword for each character.
    """
    unknown_id = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")
    encodings = (tokenizer.encode(word, add_special_tokens=False) for word in word_counts)
    total = sum(
        count * (len(word) if unknown_id in encoding.ids else len(encoding))
        for (word, count), encoding in zip(word_counts.items(), encodings, strict=True)
    )
    return total * log2(tokenizer.get_vocab_size()) / max(word_counts.total(), 1)


@lru_cache(maxsize=4)
def _load_tokenizer(name: str, data_directory: Path) -> Tokenizer:
    """Return the tokenizer of `name`, from its directory, the Hub cache or else the Hub."""
    import httpx2
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    source = Path(find_encoder(name, data_directory))
    try:
        if source.is_dir():
            tokenizer = Tokenizer.from_buffer((source / TOKENIZER_FILE).read_bytes())
        else:
            path = try_to_load_from_cache(name, TOKENIZER_FILE)
            path = path if isinstance(path, str) else hf_hub_download(name, TOKENIZER_FILE)
            tokenizer = Tokenizer.from_file(path)
    except (OSError, ValueError, httpx2.HTTPError) as error:
        message = f"model.auto_encoders: its {TOKENIZER_FILE} cannot be opened"
        hint = f"run `udgraft fetch --only encoder --encoder {name}`, or set model.encoder"
        raise InputError(f"{message} ({' '.join(str(error).split())}); {hint}", name) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
