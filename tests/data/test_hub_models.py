"""Loading a parser by its Hub name, from a local mock of the Hub."""

import hashlib
import json
import shutil
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import pytest

import udgraft
from support import assert_input_error, run_udgraft
from udgraft.io.files import list_files

COMMIT = "a" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as `owner/parser`, and `owner/encoder` without any file."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.paths.append(path)
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if path.startswith("/owner/parser/resolve/"):
            body = files[path.split("/", 5)[5]]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        elif path.startswith("/api/models/owner/parser/tree/"):
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/models/owner/parser"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/parser", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            status = 404
            headers["X-Error-Code"] = "EntryNotFound" if "/encoder/" in path else "RepoNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        files = {
            p.relative_to(tiny_model).as_posix(): p.read_bytes() for p in list_files(tiny_model)
        }
        server.files = files | {"encoder/model.py": b"", "encoder/pytorch_model.bin": b""}
        server.paths = []
        endpoint, getaddrinfo = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def resolve_loopback_only(host, *arguments, **options):
            assert host == "127.0.0.1"
            return getaddrinfo(host, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        monkeypatch.setenv("no_proxy", "*")
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.chdir(tmp_path)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_hub_model_parses_like_its_directory_and_then_offline(hub, tiny_model, monkeypatch):
    expected = run_udgraft("parse", tiny_model, "-", stdin="Glav a ra.").stdout
    assert run_udgraft("parse", "owner/parser", "-", stdin="Glav a ra.").stdout == expected
    assert not [path for path in hub.paths if path.endswith((".py", ".bin"))]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("owner").mkdir()
    (sentence,) = udgraft.load(f"hf://owner/parser@{COMMIT}").parse("Glav a ra.")
    assert f"{sentence}\n" == expected
    assert_input_error(run_udgraft("parse", "other/parser", "-"), "no such model dir", "offline")


@pytest.mark.parametrize("name", ["out/modle", "model", "./a/b", "a/b/model", Path("owner/parser")])
def test_mistyped_path_makes_no_request(hub, name):
    Path("out").mkdir()
    with pytest.raises(udgraft.InputError, match=r"no such model directory$"):
        udgraft.load(name)
    assert not hub.paths


def test_missing_hub_model_is_reported_as_a_missing_directory_too(hub):
    result = run_udgraft("parse", "otu/model", "-")
    assert_input_error(result, "otu/model: no such model directory", "Hub has no such model")
    assert_input_error(run_udgraft("parse", "owner/encoder", "-"), "has no udgraft.json")


def test_model_that_names_code_is_rejected_without_running_it(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "encoder/custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    config = json.loads((path := model / "encoder/config.json").read_text())
    path.write_text(
        json.dumps(config | {"model_type": "x", "auto_map": {"AutoConfig": "custom.X"}})
    )
    assert_input_error(run_udgraft("parse", model, "-", stdin="y\n"), "custom code")
    assert not (tmp_path / "marker").exists()
