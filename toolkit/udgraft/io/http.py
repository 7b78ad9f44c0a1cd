"""The HTTP client: JSON requests, resumable downloads and range reads, all with retries."""

import errno
import hashlib
import io
import math
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception

from udgraft.errors import InputError
from udgraft.io.files import compute_fingerprint
from udgraft.io.logging import logger, track_progress

TIMEOUT_SECONDS = 60
RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 3, 10, 20, 40)  # Outlasts a per-minute rate limit.
MAX_RETRY_AFTER_SECONDS = 300
MAX_ERROR_BODY_CHARACTERS = 300
MEGABYTE = 1_000_000

# A DNS or routing failure means "offline" only for a host that has never responded.
_responsive_hosts: set[str] = set()


class RequestError(InputError):
    """A failed request. It is retried if `is_transient`, after `retry_after_seconds` or more."""

    is_transient = False
    retry_after_seconds = 0.0


class TransientDownloadError(RequestError):
    """A connection that timed out or closed before the response was complete."""

    is_transient = True


class InvalidDownloadError(RequestError):
    """A corrupt, unsafe or malformed resource. Other resources on the same host may be valid."""


class SizeLimitError(InvalidDownloadError):
    """A resource that is larger than `RemoteFile.max_bytes`."""


class HostUnreachableError(RequestError):
    """A failure to connect to the hosts of `urls`."""

    def __init__(self, *urls: str, reason: str):
        self.urls, self.reason = urls, reason
        hosts = ", ".join(dict.fromkeys(urlsplit(url).netloc.rpartition("@")[2] for url in urls))
        hint = "check the network connection and https_proxy"
        if "certificate" in reason.lower():
            hint = "set SSL_CERT_FILE to a CA bundle that includes the certificate's issuer"
        super().__init__(f"cannot reach {hosts} ({reason}); {hint}")


class HttpStatusError(RequestError):
    """An error response, with its `status_code` and the start of its `body`."""

    def __init__(self, response: httpx2.Response, url: str, body: str = ""):
        self.status_code = response.status_code
        self.body = " ".join(body.split())[:MAX_ERROR_BODY_CHARACTERS]
        self.retry_after_seconds = _parse_retry_after(response.headers.get("Retry-After", ""))
        # OpenAI-compatible endpoints also use 429 for exhausted credit, which is permanent.
        is_rate_limit = self.status_code == 429 and "insufficient_quota" not in body
        self.is_transient = is_rate_limit or self.status_code == 408 or self.status_code >= 500
        message = f"the server returned HTTP {self.status_code} {response.reason_phrase}"
        if self.retry_after_seconds:
            message += f", with Retry-After {self.retry_after_seconds:,.0f} s"
        super().__init__(message, url)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    display_name: str
    md5: str | None = None
    max_bytes: float = math.inf


def check_url(url: str) -> None:
    """Raise `InvalidDownloadError` unless `url` is a valid HTTP or HTTPS URL."""
    try:
        parsed_url = httpx2.URL(url)
        urlsplit(url).port  # noqa: B018 (raises ValueError for a port that is out of range)
    except (httpx2.InvalidURL, ValueError) as error:
        raise InvalidDownloadError(f"is not a valid URL: {error}", url) from error
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host:
        raise InvalidDownloadError("is not an http:// or https:// URL", url)


def get_json[M: BaseModel](url: str, schema: type[M]) -> M:
    """Return the JSON response of a GET request to `url`, validated against `schema`."""
    try:
        return schema.model_validate_json(_read_body("GET", url, {"Accept": "application/json"}))
    except ValidationError as error:
        message = "the response is not the expected JSON; the API may have moved or changed"
        raise InvalidDownloadError(message, url) from error


def post_json(
    url: str,
    payload: object,
    *,
    headers: Mapping[str, str] | None = None,
    timeout_seconds: float = TIMEOUT_SECONDS,
) -> bytes:
    """POST `payload` as JSON to `url`, and return the response body."""
    return _read_body("POST", url, headers or {}, json=payload, timeout=timeout_seconds)


def download_file(remote: RemoteFile, directory: Path, *, allow_prefix: bool = False) -> Path:
    """Download `remote` into `directory`, resuming a partial download, and return its path.

    If it exceeds `remote.max_bytes`, raise `SizeLimitError`; with `allow_prefix`, instead return
    the partial file, which has that size and the suffix `.part`.
    """
    path = directory / compute_fingerprint(remote.url)[:16]
    partial_path = path.with_suffix(".part")
    if path.exists():
        return path
    logger.info("Downloading %s", remote.display_name)
    try:
        run_with_retries(
            lambda: _resume_download(remote, partial_path, allow_prefix),
            get_progress=lambda: _get_file_size(partial_path),
        )
        if remote.md5 and (actual_md5 := _compute_md5(partial_path)) != remote.md5.lower():
            message = f"the download does not match its checksum: MD5 {actual_md5}"
            raise InvalidDownloadError(f"{message}, expected {remote.md5}", remote.url)
    except InvalidDownloadError as error:
        if allow_prefix and isinstance(error, SizeLimitError):
            return partial_path
        partial_path.unlink(missing_ok=True)
        raise
    return partial_path.replace(path)


def _resume_download(remote: RemoteFile, partial_path: Path, allow_prefix: bool) -> None:
    """Append the missing bytes of `remote` to `partial_path`, with one range request."""
    offset = _get_file_size(partial_path)
    size_error = SizeLimitError(f"is larger than {remote.max_bytes:,.0f} bytes", remote.url)
    with _open_range(remote.url, f"{offset}-" if offset else "") as response:
        if response.status_code == HTTPStatus.OK:
            offset = 0  # The server ignored the Range header, if there was one.
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
            partial_path.unlink(missing_ok=True)
            raise TransientDownloadError(f"the server cannot resume at byte {offset}", remote.url)
        length = response.headers.get("Content-Length", "")
        total = offset + int(length) if length.isdecimal() else None
        if total and total > remote.max_bytes:
            if not allow_prefix:
                raise size_error
            total = int(remote.max_bytes)
        with (
            partial_path.open("ab" if offset else "wb") as file,
            track_progress(remote.display_name, total, offset) as advance_progress,
        ):
            for chunk in response.iter_raw():
                advance_progress(file.write(chunk))
                if file.tell() > remote.max_bytes:
                    file.truncate(int(remote.max_bytes))
                    raise size_error


class RangeReader(io.RawIOBase):
    """A seekable, read-only view of the resource at `url`; each read is one range request."""

    def __init__(self, url: str):
        self.url, self.downloaded_bytes, self._offset = url, 0, 0
        self._size = run_with_retries(lambda: self._request_range(0, 1))[1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._offset = max(0, offset + (0, self._offset, self._size)[whence])
        return self._offset

    def readinto(self, buffer: Any, /) -> int:
        if (length := min(len(buffer), self._size - self._offset)) <= 0:
            return 0
        data = run_with_retries(lambda: self._request_range(self._offset, length))[0][:length]
        buffer[: len(data)] = data
        self._offset += len(data)
        self.downloaded_bytes += len(data)
        return len(data)

    def _request_range(self, offset: int, length: int) -> tuple[bytes, int]:
        """Return `length` bytes from `offset`, and the total size of the resource."""
        with _open_range(self.url, f"{offset}-{offset + length - 1}") as response:
            byte_range, _, size = response.headers.get("Content-Range", "").partition("/")
            if not (byte_range.startswith(f"bytes {offset}-") and size.isdecimal()):
                raise InvalidDownloadError("the server does not support range requests", self.url)
            return b"".join(response.iter_raw()), int(size)


def run_with_retries[T](
    send_request: Callable[[], T], get_progress: Callable[[], int] = lambda: 0
) -> T:
    """Return the result of `send_request`, retrying transient errors by `RETRY_DELAYS_SECONDS`.

    The attempt count restarts whenever `get_progress` returns a new maximum.
    """
    max_progress = get_progress()

    def reset_attempts_on_progress(state: RetryCallState) -> None:
        nonlocal max_progress
        if (progress := get_progress()) > max_progress:
            max_progress, state.attempt_number = progress, 1

    def compute_delay(state: RetryCallState) -> float:
        delay = (*RETRY_DELAYS_SECONDS, math.inf)[state.attempt_number - 1]
        return max(delay, _get_error(state).retry_after_seconds)

    return Retrying(
        retry=retry_if_exception(lambda e: isinstance(e, RequestError) and e.is_transient),
        after=reset_attempts_on_progress,
        wait=compute_delay,
        stop=lambda state: state.upcoming_sleep > MAX_RETRY_AFTER_SECONDS,
        before_sleep=lambda state: logger.info(
            "Retrying in %.0f s: %s", state.upcoming_sleep, _get_error(state)
        ),
        reraise=True,
    )(send_request)


def _get_error(state: RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


@contextmanager
def translate_transport_errors(url: str) -> Iterator[None]:
    """Re-raise the httpx2 exceptions of a request to `url` as subclasses of `RequestError`."""
    try:
        yield
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
        root_error: BaseException = error
        while next_error := root_error.__cause__ or root_error.__context__:
            root_error = next_error
        failed_url = str(error.request.url)  # After a redirect, this is another host.
        reason = getattr(root_error, "strerror", None) or str(error) or type(error).__name__
        is_offline = error.request.url.host not in _responsive_hosts and (
            isinstance(root_error, socket.gaierror)
            or getattr(root_error, "errno", None) == errno.ENETUNREACH
        )
        unreachable = HostUnreachableError(failed_url, reason=reason)
        is_untrusted = isinstance(root_error, ssl.SSLCertVerificationError)
        unreachable.is_transient = not (is_offline or is_untrusted)
        raise unreachable from error
    except (httpx2.TimeoutException, httpx2.NetworkError, httpx2.RemoteProtocolError) as error:
        reason = str(error) or type(error).__name__
        raise TransientDownloadError(f"the connection was interrupted ({reason})", url) from error
    except (httpx2.LocalProtocolError, UnicodeEncodeError) as error:
        # The exception's text would disclose the header's value, which may be an API key.
        raise RequestError("the request contains an invalid character", url) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise InvalidDownloadError(f"the request failed: {error}", url) from error


def _read_body(method: str, url: str, headers: Mapping[str, str], **options: Any) -> bytes:
    def send_request() -> bytes:
        with _open_response(method, url, headers, **options) as response:
            return response.read()

    return run_with_retries(send_request)


def _open_range(url: str, byte_range: str) -> Any:
    """Open a GET response for `byte_range` of `url`, without content encoding; "" is all bytes."""
    range_header = {"Range": f"bytes={byte_range}"} if byte_range else {}
    return _open_response("GET", url, {"Accept-Encoding": "identity"} | range_header)


@contextmanager
def _open_response(
    method: str, url: str, headers: Mapping[str, str], **options: Any
) -> Iterator[httpx2.Response]:
    """Yield a streaming response. Raise `HttpStatusError` unless its status is 2xx or 416."""
    check_url(url)
    with (
        _create_client() as client,
        translate_transport_errors(url),
        client.stream(method, url, headers=headers, **options) as response,
    ):
        _responsive_hosts.add(response.url.host)
        is_range_error = response.status_code == 416 and "Range" in headers
        if not (response.is_success or is_range_error):
            body = next(response.iter_bytes(16_384), b"").decode(errors="replace")
            raise HttpStatusError(response, url, body)
        yield response


def _create_client() -> httpx2.Client:
    try:
        return httpx2.Client(
            headers={"User-Agent": f"udgraft/{version('udgraft')}"},
            verify=_load_ssl_context(os.environ.get("SSL_CERT_FILE")),
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
        )
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        variables = "https_proxy, http_proxy, all_proxy, no_proxy or SSL_CERT_FILE"
        raise InputError(f"{variables} has an unsupported value: {error}") from error


@cache
def _load_ssl_context(ca_file: str | None) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or the system's certificates if it is None."""
    return ssl.create_default_context(cafile=ca_file or None)


def _parse_retry_after(value: str) -> float:
    """Return a Retry-After `value`, in seconds or an HTTP date, as seconds; 0 if it is invalid."""
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
