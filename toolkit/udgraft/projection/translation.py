"""Cached line-by-line machine translation, and the client for OpenAI-style chat endpoints."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from itertools import batched
from pathlib import Path
from typing import Protocol

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint, write_text
from udgraft.io.http import (
    HostUnreachableError,
    HttpStatusError,
    TransientDownloadError,
    check_url,
    post_json,
)
from udgraft.io.logging import format_line_numbers, log_warning, logger, track_progress
from udgraft.text.reading import InputFormat, read_parallel_side
from udgraft.text.tokenization import normalize_line

BATCH_LINES = 20

KEY_VARIABLE = "UDGRAFT_CHAT_KEY"
PROMPT = (
    "Translate each numbered {original} sentence into {language}. Stay word for word: keep the "
    "order of the words and their number, as far as {language} allows. Answer with one line for "
    "each sentence, starting with its number, and with nothing else."
)
TIMEOUT_SECONDS = 300
INCOMPLETE_FINISH_REASONS = {"length", "max_tokens", "content_filter", "safety", "error"}

_NUMBERED_LINE = re.compile(r"\s*([0-9]{1,4})[.):]\s+(\S.*)")
_RESUME_HINT = "the same command resumes from the cache"


class Translator(Protocol):
    cache_key: list[str]  # Everything that a translation depends on, apart from its line.

    def translate_lines(self, lines: Sequence[str]) -> list[str]:
        """Return a translation of each line, or "" where there is none."""


def translate_file(
    source: Path, output: Path, translator: Translator, cache: Path, input_format: InputFormat
) -> None:
    """Write one line to `output` for each line or sentence of `source`."""
    sentences = read_parallel_side(source, input_format)
    lines = [(s.get_comment("text") or " ".join(s.forms)) if s else "" for s in sentences]
    translations = translate_with_cache(lines, translator, cache)
    with write_text(output) as file:
        file.writelines(f"{translation}\n" for translation in translations)


def translate_with_cache(lines: Sequence[str], translator: Translator, cache: Path) -> list[str]:
    """Return a translation of each line, or "" for a blank or failed one, and update `cache`."""
    keys = {line: compute_fingerprint([translator.cache_key, line]) for line in lines if line}
    with _open_cache(cache) as database:
        query = "SELECT text FROM translations WHERE key = ?"
        rows = ((line, database.execute(query, [key]).fetchone()) for line, key in keys.items())
        cached = {line: row[0] for line, row in rows if row}
        pending = [line for line in keys if line not in cached]
        logger.info(
            "%s lines to translate; %s are cached.", f"{len(pending):,}", f"{len(cached):,}"
        )
        with track_progress("Translating", len(pending)) as advance:
            for batch in batched(pending, BATCH_LINES, strict=False):
                texts = map(normalize_line, translator.translate_lines(batch))
                translations = {line: text for line, text in zip(batch, texts, strict=True) if text}
                if not (translations or cached):
                    message = f"--model gave no usable translation of the first {len(batch)} lines"
                    raise InputError(message)
                entries = [(keys[line], text) for line, text in translations.items()]
                with database:
                    database.executemany("REPLACE INTO translations VALUES (?, ?)", entries)
                cached |= translations
                advance(len(batch))
    if failed := [index for index, line in enumerate(lines, 1) if line and line not in cached]:
        log_warning(
            f"{len(failed):,} translations failed; left blank: {format_line_numbers(failed)}"
        )
    return [cached.get(line, "") for line in lines]


@contextmanager
def _open_cache(path: Path) -> Iterator[sqlite3.Connection]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS translations (key TEXT PRIMARY KEY, text)")
            yield database
    except sqlite3.Error as error:
        raise InputError(f"invalid --cache database: {error}", path) from error


class ChatTranslator:
    def __init__(
        self, endpoint: str, model: str, from_language: str, to_language: str, api_key: str = ""
    ):
        check_url(endpoint)
        self._url = endpoint.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model, self._api_key = model, api_key.strip()
        self._prompt = PROMPT.format(original=from_language, language=to_language)
        self._has_succeeded = False
        self.cache_key = [self._url, model, self._prompt]

    def translate_lines(self, lines: Sequence[str]) -> list[str]:
        """Return a translation of each line. If the response is invalid, bisect `lines`."""
        message = "\n".join(f"{index}. {line}" for index, line in enumerate(lines, 1))
        if translations := parse_numbered_lines(self._request_completion(message), len(lines)):
            return translations
        if len(lines) == 1:
            return [""]
        middle = len(lines) // 2
        return self.translate_lines(lines[:middle]) + self.translate_lines(lines[middle:])

    def _request_completion(self, message: str) -> str:
        """Return the completion of `message`, or "" if it is truncated or `message` is filtered."""
        try:
            response = self._post_message(message)
        except HttpStatusError as error:
            hint = f"; {_RESUME_HINT}" if error.is_transient else ""
            if error.status_code == HTTPStatus.UNAUTHORIZED:
                hint = f"; check {KEY_VARIABLE}"
            elif error.status_code == HTTPStatus.FORBIDDEN and not self._api_key:
                hint = f"; {KEY_VARIABLE} is not set"
            elif error.status_code == HTTPStatus.BAD_REQUEST and self._accepts_requests():
                return ""
            raise InputError(f"{error}: {error.body!r}{hint}") from error
        except (HostUnreachableError, TransientDownloadError) as error:
            raise InputError(f"{error}; {_RESUME_HINT}") from error
        try:
            choice = json.loads(response)["choices"][0]
            is_incomplete = str(choice.get("finish_reason")).lower() in INCOMPLETE_FINISH_REASONS
            return "" if is_incomplete else str(choice["message"]["content"] or "")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError("the response is not a chat completion", self._url) from error

    def _accepts_requests(self) -> bool:
        """Return whether any request succeeds, so that a status 400 is due to the text alone."""
        if not self._has_succeeded:
            with suppress(HttpStatusError):
                self._post_message("1. 1")
        return self._has_succeeded

    def _post_message(self, message: str) -> bytes:
        messages = [
            {"role": "system", "content": self._prompt},
            {"role": "user", "content": message},
        ]
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        payload = {"model": self._model, "messages": messages}
        response = post_json(self._url, payload, headers=headers, timeout_seconds=TIMEOUT_SECONDS)
        self._has_succeeded = True
        return response


def parse_numbered_lines(completion: str, line_count: int) -> list[str]:
    """Return the lines numbered 1 to `line_count` in `completion`, or [] if any is missing.

    A reasoning block, a preamble and a closing remark after a blank line are ignored. Any other
    unnumbered line may continue a translation, and makes the completion invalid.
    """
    answer = re.split(r"</think(?:ing)?>", completion)[-1]
    matches, follows_blank_line = [], False
    for line in re.split(r"<think(?:ing)?>", answer)[0].splitlines():
        is_blank = not line.strip("` \t")
        if match := _NUMBERED_LINE.match(line):
            matches.append(match)
        elif matches and not is_blank:
            if not follows_blank_line:
                return []
            break
        follows_blank_line = is_blank
    is_complete = [int(match[1]) for match in matches] == [*range(1, line_count + 1)]
    return [match[2] for match in matches] if is_complete else []
