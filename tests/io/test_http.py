"""The retry policy and request headers of the HTTP client, against a scripted loopback server."""

import socket
import ssl
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from udgraft.io import http


class ScriptedHandler(BaseHTTPRequestHandler):
    """Send the next of `server.responses`: (status, headers, body), "drop" or "stall"."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers))
        response = self.server.responses.pop(0)
        if response == "stall":
            self.rfile.read(1)  # Returns when the client times out and disconnects.
        elif response != "drop":
            status, headers, body = response
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Return the list of requested retry delays; `time.sleep` is mocked."""
    monkeypatch.setattr(time, "sleep", (delays := []).append)
    return delays


OK = (200, {}, b"ok")


@pytest.mark.parametrize("failure", ["drop", "stall", (503, {}, b""), (429, {}, b"")])
def test_transient_failure_is_retried(server, delays, failure):
    server.responses = [failure, OK]
    assert http.post_json(server.url, {}, timeout_seconds=0.5) == b"ok"
    assert delays == [1]
    assert server.requests[0][1]["User-Agent"].startswith("udgraft/")


def test_refused_connection_is_retried_for_over_a_minute(server, delays):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(http.HostUnreachableError, match="Connection refused"):
            http.post_json(f"http://127.0.0.1:{closed_socket.getsockname()[1]}", {})
    assert sum(delays) > 60


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_sets_the_delay(server, delays, is_date):
    value = formatdate(time.time() + 90, usegmt=True) if is_date else "90"
    server.responses = [(429, {"Retry-After": value}, b""), OK]
    assert http.post_json(server.url, {}) == b"ok"
    assert 60 < delays[0] <= 90


@pytest.mark.parametrize(
    "response",
    [(403, {}, b"blocked"), (429, {}, b"insufficient_quota"), (503, {"Retry-After": 9999}, b"")],
)
def test_permanent_failure_is_raised_with_its_body(server, delays, response):
    server.responses = [response]
    with pytest.raises(http.HttpStatusError) as raised:
        http.post_json(server.url, {})
    assert (raised.value.status_code, raised.value.body.encode()) == response[::2]
    assert not delays


def test_progress_resets_the_attempt_count(server, delays, tmp_path):
    server.responses = [
        (206, {"Content-Range": f"bytes {i}-9/10", "Content-Length": 10 - i}, b"%d" % i)
        for i in range(10)
    ]
    path = http.download_file(http.RemoteFile(server.url, "digits"), tmp_path)
    assert path.read_bytes() == b"0123456789"
    assert delays == [1] * 9


def test_repeated_prefix_does_not_count_as_progress(server, tmp_path):
    server.responses = [(200, {"Content-Length": 10}, b"01234")] * 6
    with pytest.raises(http.TransientDownloadError):
        http.download_file(http.RemoteFile(server.url, "digits"), tmp_path)


def test_proxy_variable_is_used(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    server.responses = [OK]
    http.post_json(f"{server.url}/path", {})
    assert server.requests[0][0] == f"{server.url}/path"  # Only a proxy receives an absolute URL.


def test_redirect_to_another_origin_drops_the_authorization_header(server):
    server.responses = [(307, {"Location": server.url.replace("127.0.0.1", "localhost")}, b""), OK]
    http.post_json(server.url, {}, headers={"Authorization": "Bearer key"})
    assert [headers["Authorization"] for _, headers in server.requests] == ["Bearer key", None]


@pytest.mark.parametrize(
    ("cause", "hint"),
    [
        (ssl.SSLCertVerificationError(1, "certificate verify failed"), "SSL_CERT_FILE"),
        (socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"), "https_proxy"),
    ],
)
def test_certificate_and_dns_errors_are_not_retried(delays, cause, hint):
    def fail_to_connect():
        request = httpx2.Request("GET", "https://host.invalid")
        with http.translate_transport_errors(str(request.url)):
            raise httpx2.ConnectError("", request=request) from cause

    with pytest.raises(http.HostUnreachableError, match=f"host.invalid.*{hint}"):
        http.run_with_retries(fail_to_connect)
    assert not delays
