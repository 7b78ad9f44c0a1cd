"""`udgraft fetch` against a loopback server that mocks LINDAT, OPUS and the Hub."""

import gzip
import hashlib
import io
import json
import os
import socket
import tarfile
import threading
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from uuid import NAMESPACE_URL, uuid5

import pytest
from huggingface_hub import constants

from support import assert_input_error, run_udgraft
from udgraft.data.directory import find_encoder, lock_data_directory
from udgraft.data.request import OPUS_API
from udgraft.io import http
from udgraft.io.manifest import SourceRanks, read_source_ranks
from udgraft.text.corpora import find_raw_text
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.languages import resolve_language

TREE = b"1\tDemat\t_\tINTJ\t_\t_\t0\troot\t_\t_\n\n"
TEST_FILE = "UD_Breton-KEB/br_keb-ud-test.conllu"
COMMIT = "c0ffee" * 6 + "0123"
MODEL = {"config.json": b"{}", "vocab.txt": b"[UNK]\n", "model.safetensors": b"weights"}


def build_release_archive(version, extra=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        member = tarfile.TarInfo(f"ud-treebanks-v{version}/{TEST_FILE}")
        member.size, member.mode = len(TREE), 0o4777
        tar.addfile(member, io.BytesIO(TREE))
        if extra:
            tar.addfile(extra)
    return gzip.compress(buffer.getvalue(), mtime=0)


def corrupt_gzip_crc(gzipped):
    return gzipped[:-8] + bytes(4) + gzipped[-4:]


class MockServices(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.items, self.listings = {}, {}, []
        self.requests = []  # (path, Range)
        self.truncated_response_counts = {}  # By path; each such response ends halfway.
        self.unavailable_count = 0
        self.honours_ranges = True

    def add_release(self, version, handle, archive=None, md5=None, algorithm="MD5"):
        archive = archive or build_release_archive(version)
        item, bundle, stream, other = (str(uuid5(NAMESPACE_URL, handle + n)) for n in "1234")
        checksum = {
            "checkSumAlgorithm": algorithm,
            "value": md5 or hashlib.md5(archive).hexdigest(),
        }
        bundles = [{"uuid": other, "name": "LICENSE"}, {"uuid": bundle, "name": "ORIGINAL"}]
        streams = [
            {"uuid": uuid, "name": name, "sizeBytes": len(archive), "checkSum": checksum}
            for uuid, name in [
                (other, f"ud-tools-v{version}.tgz"),
                (stream, f"ud-treebanks-v{version}.tgz"),
            ]
        ]
        content = f"/api/core/bitstreams/{stream}/content"
        self.items[f"hdl:{handle}"] = f"/api/core/items/{item}"
        self.files |= {
            f"/api/core/items/{item}": {"uuid": item},
            f"/api/core/items/{item}/bundles": {"_embedded": {"bundles": bundles}},
            f"/api/core/bundles/{bundle}/bitstreams": {"_embedded": {"bitstreams": streams}},
            content: archive,
        }
        return content

    def add_raw(self, corpus, code, text, size=0):
        self._add_listing(
            corpus, "mono", code, "", f"{code}.tok.gz", gzip.compress(b"tokenised"), size
        )
        return self._add_listing(
            corpus, "mono", code, "", f"{code}.txt.gz", gzip.compress(text), size
        )

    def add_parallel(self, corpus, **sides):
        pair, buffer = "-".join(sorted(sides)), io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as files:
            files.writestr("README", "")
            files.writestr(f"{corpus}.{pair}.ids", "")
            for code, text in sides.items():
                files.writestr(f"{corpus}.{pair}.{code}", text)
        return self._add_listing(
            corpus, "moses", *sorted(sides), f"{pair}.txt.zip", buffer.getvalue(), 0
        )

    def _add_listing(self, corpus, file_type, source, target, name, contents, size):
        path = f"/OPUS-{corpus}/v1/{file_type}/{name}"
        self.files[path] = contents
        listing = {"corpus": corpus, "preprocessing": file_type, "source": source, "target": target}
        self.listings.append(listing | {"url": self.url + path, "size": size, "version": "v1"})
        return path

    def add_model(self, name, files):
        tree = self.files[f"/api/models/{name}/tree/{COMMIT}"] = []
        self.files[f"/api/models/{name}"] = {"id": name, "sha": COMMIT}
        for path, contents in files.items():
            size = len(contents)
            blob = hashlib.sha1(b"blob %d\0" % size + contents).hexdigest()
            tree.append({"type": "file", "path": path, "size": size, "oid": blob})
            if path.endswith((".safetensors", ".bin")):
                sha256 = hashlib.sha256(contents).hexdigest()
                tree[-1]["lfs"] = {"oid": sha256, "size": size, "pointerSize": 134}
            self.files[f"/{name}/resolve/{COMMIT}/{path}"] = contents

    def get_range_headers(self, path):
        return [header for request_path, header in self.requests if request_path == path]


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        path, query = address.path, dict(parse_qsl(address.query))
        server.requests.append((path, self.headers["Range"]))
        body = server.files.get(path)
        if server.unavailable_count:
            server.unavailable_count -= 1
            return self.send_body(503)
        if path == "/api/pid/find" and query["id"] in server.items:
            return self.send_body(302, headers={"Location": server.items[query["id"]]})
        if path == "/opusapi" and query.pop("version") == "latest":
            body = {"corpora": [row for row in server.listings if query.items() <= row.items()]}
        if body is None:
            return self.send_body(404)
        if not isinstance(body, bytes):
            return self.send_body(200, json.dumps(body).encode())
        if not (self.headers["Range"] and server.honours_ranges):
            etag = hashlib.sha256(body).hexdigest()
            return self.send_body(200, body, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT})
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        start, end = int(first), min(int(last or len(body)) + 1, len(body))
        if start >= len(body):
            return self.send_body(416, headers={"Content-Range": f"bytes */{len(body)}"})
        span = f"bytes {start}-{end - 1}/{len(body)}"
        return self.send_body(206, body[start:end], {"Content-Range": span})

    def do_HEAD(self):
        self.do_GET()

    def send_body(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.server.truncated_response_counts.get(self.path):
            self.server.truncated_response_counts[self.path] -= 1
            body = body[: len(body) // 2]
        if self.command == "GET":
            with suppress(ConnectionError):  # The client closes the connection at --max-mb.
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def services(monkeypatch):
    server = MockServices()
    server.archive = server.add_release("2.13", "11234/1-5287")
    server.add_release("2.3", "11234/1-2895")
    server.add_raw("wikimedia", "br", b"Bras eo.\n")
    server.add_raw("Tatoeba", "br", b"Demat.\n\nKenavo.")
    server.add_raw("CCMatrix", "br", b"click here\n")
    server.add_parallel("Tatoeba", br="Demat.\n", fr="Bonjour.\n")
    server.add_parallel("Tatoeba", br="Kenavo.\n", en="Goodbye.\n")
    server.add_model("org/tiny", MODEL | {"pytorch_model.bin": b"pickle", "code.py": b"code"})

    # Restrict all traffic to loopback: disable proxies and huggingface_hub's telemetry.
    monkeypatch.setenv("no_proxy", "*")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"{server.url}/no")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", f"{server.url}/no")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(http, "RETRY_DELAYS_SECONDS", (0,))
    threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def run_fetch(services, data):
    def run_command(*arguments, url=services.url):
        mirrors = ["--lindat-url", f"{url}/api", "--opus-url", f"{url}/opusapi", "--hub-url", url]
        defaults = ["--data", data, "--langs", "br", "--encoder", "org/tiny"]
        return run_udgraft("fetch", *mirrors, *defaults, *arguments)

    return run_command


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)


def test_fetch_installs_every_component(run_fetch, data):
    result = run_fetch("--langs", "Breton,br")
    assert result.exit_code == 0, result.stderr
    files = read_files(data)
    del files["fetched.json"]
    assert files == {
        f"ud/{TEST_FILE}": TREE,
        "raw/br.txt": b"Demat.\nKenavo.\nBras eo.\n",
        "parallel/tatoeba-br-fr.br.txt": b"Demat.\n",
        "parallel/tatoeba-br-fr.fr.txt": b"Bonjour.\n",
        "parallel/tatoeba-br-en.br.txt": b"Kenavo.\n",
        "parallel/tatoeba-br-en.en.txt": b"Goodbye.\n",
    } | {f"encoders/tiny/{name}": file for name, file in MODEL.items()}
    assert "3 lines from Tatoeba, wikimedia" in result.stdout
    assert [treebank.name for treebank in Catalogue(data / "ud").treebanks] == ["Breton-KEB"]
    assert find_raw_text(data, resolve_language("br")) == data / "raw/br.txt"
    assert not (data / "ud" / TEST_FILE).stat().st_mode & 0o4111
    assert list(data.parent.iterdir()) == [data]
    assert not (data / ".downloads").exists()


def test_manifest_records_source_checksums(run_fetch, services, data):
    run_fetch()
    parts = json.loads((data / "fetched.json").read_text())["parts"]
    assert list(parts) == ["ud", "raw/br", "parallel/br", "encoders/tiny"]
    for source in (source for part in parts.values() for source in part["sources"]):
        served = services.files[urlsplit(source["url"]).path]
        assert source["sha256"] == hashlib.sha256(served).hexdigest()


def test_rerun_downloads_only_missing_components(run_fetch, services, data):
    run_fetch()
    before = read_files(data)
    services.requests.clear()
    assert run_fetch().stdout.count("already fetched") == 4
    assert not services.requests
    (data / "parallel/tatoeba-br-fr.fr.txt").unlink()
    assert run_fetch().stdout.count("already fetched") == 3
    assert read_files(data) == before


def test_verify_finds_changed_and_missing_files(run_fetch, data):
    assert_input_error(run_fetch("--verify"), "nothing to verify")
    run_fetch()
    assert run_fetch("--verify").stdout.count("intact") == 4
    write_file(data / "ud" / TEST_FILE, b"")
    (data / "raw/br.txt").unlink()
    result = run_fetch("--verify")
    assert_input_error(result, "br.txt: is missing")
    assert "ud: has changed" in result.stderr


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_interrupted_download_resumes_in_the_next_run(
    run_fetch, services, data, honours_ranges, monkeypatch
):
    monkeypatch.setattr(http, "RETRY_DELAYS_SECONDS", ())
    services.honours_ranges = honours_ranges
    services.truncated_response_counts[services.archive] = 1
    assert_input_error(run_fetch("--only", "ud"), "connection was interrupted")
    assert not data.exists()
    (part,) = data.parent.rglob("*.part")
    size = part.stat().st_size
    assert run_fetch("--only", "ud").exit_code == 0
    assert services.get_range_headers(services.archive)[1:] == [f"bytes={size}-"]
    assert read_files(data / "ud") == {TEST_FILE: TREE}
    assert list(data.parent.iterdir()) == [data]


def test_oversized_partial_file_restarts_the_download(run_fetch, services, data):
    services.truncated_response_counts[services.archive], services.honours_ranges = 2, False
    run_fetch("--only", "ud")
    services.honours_ranges = True
    write_file(next(data.parent.rglob("*.part")), bytes(10_000))
    assert run_fetch("--only", "ud").exit_code == 0
    assert services.get_range_headers(services.archive)[2:] == ["bytes=10000-", None]


def test_http_503_and_dropped_connection_are_retried(run_fetch, services):
    services.unavailable_count = services.truncated_response_counts[services.archive] = 1
    result = run_fetch("--only", "ud")
    assert result.exit_code == 0
    assert result.stderr.count("Retrying") == 2


def test_finished_corpora_are_not_downloaded_again(run_fetch, services):
    services.truncated_response_counts["/OPUS-wikimedia/v1/mono/br.txt.gz"] = 2
    services.honours_ranges = False
    assert [run_fetch("--only", "raw").exit_code for _ in range(2)] == [1, 0]
    assert services.get_range_headers("/OPUS-Tatoeba/v1/mono/br.txt.gz") == [None]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"md5": "0" * 32}, "does not match its checksum"),
        ({"archive": corrupt_gzip_crc(build_release_archive("2.13")), "algorithm": None}, "CRC"),
        ({"archive": b"<html>Welcome</html>"}, "corrupt archive"),
    ],
)
def test_corrupt_release_is_deleted(run_fetch, services, data, overrides, expected_message):
    services.add_release("2.13", "11234/1-5287", **overrides)
    assert_input_error(run_fetch("--only", "ud"), expected_message)
    assert not list(data.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "file_type"),
    [
        ("../../../../escaped", tarfile.REGTYPE),
        ("{outside}/escaped", tarfile.REGTYPE),
        ("release/link", tarfile.SYMTYPE),
        ("release/link", tarfile.LNKTYPE),
        ("release/device", tarfile.CHRTYPE),
        ("release/pipe", tarfile.FIFOTYPE),
    ],
)
def test_unsafe_archive_member_is_rejected(run_fetch, services, tmp_path, name, file_type):
    member = tarfile.TarInfo(name.format(outside=tmp_path))
    member.type, member.linkname = file_type, str(tmp_path)
    services.add_release("2.13", "11234/1-5287", build_release_archive("2.13", member))
    assert_input_error(run_fetch("--only", "ud"), "unsafe archive")
    assert not list(tmp_path.iterdir())


def test_installed_release_is_never_replaced(run_fetch, data):
    assert "UD 2.3" in run_fetch("--only", "ud", "--ud", "2.3").stdout
    assert_input_error(run_fetch("--ud", "2.13"), "contains UD 2.3", "another --data directory")
    assert (data / "raw/br.txt").exists()
    assert "already fetched (UD 2.3)" in run_fetch().stdout


def test_unknown_release_is_fetched_by_handle(run_fetch, services, data):
    services.add_release("2.99", "11234/1-9999")
    assert_input_error(run_fetch("--ud", "2.99"), "give its handle")
    assert not services.requests
    assert run_fetch("--only", "ud", "--ud", "http://hdl.handle.net/11234/1-9999").exit_code == 0
    assert read_files(data / "ud") == {TEST_FILE: TREE}


def test_user_provided_files_are_not_replaced(run_fetch, services, data):
    for name in ("ud/UD_Mine-X/notes", "raw/Breton.txt.gz", "encoders/org--tiny/config.json"):
        write_file(data / name, b"mine")
    write_file(data / "parallel/tatoeba-br-fr.fr.txt", b"mine")
    before = read_files(data)
    result = run_fetch()
    assert_input_error(result, "tatoeba-br-fr.fr.txt", "move it")
    assert result.stdout.count("user-provided") == 3
    assert {n: file for n, file in read_files(data).items() if not n.startswith(".")} == before
    assert_input_error(run_fetch("--only", "ud", "--ud", "2.13"), "user-provided treebanks")


def test_new_settings_replace_fetched_text_unless_it_was_edited(run_fetch, data):
    run_fetch()
    assert run_fetch("--corpora", "ccmatrix,Tatoeba", "--pivots", "French").exit_code == 0
    assert (data / "raw/br.txt").read_text() == "click here\nDemat.\nKenavo.\n"
    assert sorted(read_files(data / "parallel")) == ["tatoeba-br-fr.br.txt", "tatoeba-br-fr.fr.txt"]
    write_file(data / "raw/br.txt", b"corrected\n")
    assert "kept user-provided br.txt" in run_fetch().stdout
    assert (data / "raw/br.txt").read_text() == "corrected\n"


def make_incompressible_lines(prefix):
    return [f"{prefix} {i} {hashlib.sha256(b'%d' % i).hexdigest()}" for i in range(10_000)]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_large_raw_corpus_is_truncated_to_the_size_limit(run_fetch, services, data, honours_ranges):
    services.honours_ranges = honours_ranges
    lines = make_incompressible_lines("br")
    services.add_raw("OfisPublik", "br", "\n".join(lines).encode(), size=400)
    result = run_fetch("--only", "raw", "--max-mb", 0.15)
    assert "Tatoeba, OfisPublik (truncated)" in result.stdout
    assert "beyond --max-mb 0.15: wikimedia" in result.stderr
    assert "warning" not in result.stderr
    fetched_lines = (data / "raw/br.txt").read_text().splitlines()[2:]
    assert 3_000 < len(fetched_lines) < 4_000
    assert fetched_lines == lines[: len(fetched_lines)]
    assert "10,003 lines" in run_fetch("--only", "raw").stdout


def test_large_parallel_corpus_is_truncated_and_stays_aligned(run_fetch, services, data):
    sides = {code: make_incompressible_lines(code) for code in ("br", "en")}
    path = services.add_parallel("wikimedia", **{c: "\n".join(x) for c, x in sides.items()})
    assert "wikimedia (truncated)" in run_fetch("--only", "parallel", "--max-mb", 0.2).stdout
    br, en = ((data / f"parallel/wikimedia-br-en.{c}.txt").read_text().splitlines() for c in sides)
    assert 1_500 < len(br) < 3_000
    assert (br, en) == (sides["br"][: len(br)], sides["en"][: len(br)])
    byte_ranges = (header[6:].split("-") for header in services.get_range_headers(path) if header)
    assert sum(int(last) + 1 - int(first) for first, last in byte_ranges) <= 200_000

    services.honours_ranges = False
    result = run_fetch("--only", "parallel", "--max-mb", 0.3)
    assert "does not support range requests" in result.stderr
    assert "2 lines from Tatoeba" in result.stdout


def test_small_corpus_produces_a_warning(run_fetch):
    assert "warning: only 3 lines of raw text for Breton" in run_fetch("--only", "raw").stderr


@pytest.mark.parametrize("label", ["tl", "fil"])
def test_equivalent_codes_are_fetched_into_one_language(run_fetch, services, data, label):
    services.add_raw("TED2020", "tl", b"isa\n")
    services.add_raw("GlobalVoices", "fil", b"dalawa\n")
    services.add_parallel("TED2020", tl="isa\n", en="one\n")
    services.add_parallel("TED2020", fil="tatlo\n", en="three\n")
    assert run_fetch("--langs", label, "--only", "raw", "--only", "parallel").exit_code == 0
    assert read_files(data / "raw") == {"tl.txt": b"dalawa\nisa\n"}
    assert read_files(data / "parallel") == {
        "ted2020-tl-en.tl.txt": b"isa\n",
        "ted2020-tl-en.en.txt": b"one\n",
        "ted2020-fil-en.tl.txt": b"tatlo\n",
        "ted2020-fil-en.en.txt": b"three\n",
    }


def test_regional_codes_are_fetched(run_fetch, services, data):
    for corpus, code in (("Tatoeba", "cmn"), ("TED2020", "zh_cn"), ("QED", "zh")):
        services.add_raw(corpus, code, code.encode())
    run_fetch("--langs", "zh", "--only", "raw")
    assert (data / "raw/zh.txt").read_text().split() == ["cmn", "zh_cn", "zh"]


def test_source_ranks_follow_the_order_of_preference(run_fetch, services, data):
    services.add_parallel("bible-uedin", br="Amen.\n", en="Amen!\n")
    run_fetch("--only", "raw", "--only", "parallel")
    raw_ranks = read_source_ranks(data / "raw/br.txt")
    assert [raw_ranks.get_rank(line_number) for line_number in (1, 2, 3)] == [1, 1, 2]
    stems = ("custom", "tatoeba-br-fr", "tatoeba-br-en", "bible-uedin-br-en")
    paths = (data / f"parallel/{stem}.br.txt" for stem in stems)
    assert [read_source_ranks(path).get_rank(1) for path in paths] == [0, 1, 1, 2]
    write_file(data / "raw/br.txt", b"edited\n")
    assert read_source_ranks(data / "raw/br.txt") == SourceRanks()


def test_listing_without_url_is_ignored(run_fetch, services):
    services.add_parallel("QED", br="Skol.\n", en="School.\n")
    services.listings[-1]["url"] = ""
    assert "QED" not in run_fetch("--only", "parallel").output


def test_default_opus_url_has_no_trailing_slash():
    assert OPUS_API.endswith("/opusapi")


def test_user_directory_named_partial_is_not_renamed(run_fetch, data):
    write_file(data.with_suffix(".partial") / "notes", b"notes")
    assert_input_error(run_fetch(), "data.partial: was not created by fetch")
    assert read_files(data.parent) == {"data.partial/notes": b"notes"}


def test_modified_parallel_file_is_rejected_before_any_request(run_fetch, services, data):
    run_fetch("--only", "parallel")
    write_file(data / "parallel/tatoeba-br-en.br.txt", b"edited\n")
    services.requests.clear()
    assert_input_error(run_fetch("--only", "parallel", "--pivots", "fr"), "br.txt: was modified")
    assert not services.requests


def test_size_limit_applies_to_a_listing_without_size(run_fetch, services, data):
    services.files[services.add_raw("QED", "br", b"", size="")] = bytes(2000)
    assert "skipping QED" in run_fetch("--only", "raw", "--max-mb", 0.001).stderr
    assert (data / "raw/br.txt").exists()


def test_missing_language_does_not_abort_other_components(run_fetch, data):
    assert_input_error(run_fetch("--langs", "yo,br"), "OPUS has no raw text for Yoruba (yo)")
    assert (data / "raw/br.txt").exists()
    assert (data / "encoders/tiny").exists()


def test_non_default_corpora_are_listed_and_parallel_text_is_optional(run_fetch, services):
    services.add_raw("NLLB", "yo", b"Bawo ni.\n", size=900)
    assert_input_error(run_fetch("--langs", "yo"), "--corpora from NLLB (0.9 MB)")
    result = run_fetch("--langs", "yo", "--corpora", "NLLB,Tatoba")
    assert result.exit_code == 0
    assert "warning: OPUS has no parallel text for Yoruba" in result.stderr
    assert "warning: OPUS has no corpus Tatoba" in result.stderr
    assert_input_error(run_fetch("--langs", "yo", "--only", "parallel"), "no parallel text")


def test_newer_manifest_format_is_rejected(run_fetch, data):
    data.mkdir()
    (data / "fetched.json").write_text('{"format": 2, "parts": "in another shape"}')
    assert_input_error(run_fetch("--verify"), "format 2 needs a newer udgraft")


def test_corrupt_corpus_is_skipped_and_retried_in_the_next_run(run_fetch, services, data):
    path = services.add_raw("QED", "br", b"Skol.\n" * 10_000)
    intact, services.files[path] = services.files[path], corrupt_gzip_crc(services.files[path])
    assert "skipping QED br" in run_fetch("--only", "raw").stderr
    assert "Skol" not in (data / "raw/br.txt").read_text()
    services.files[path] = intact
    assert "10,003 lines" in run_fetch("--only", "raw").stdout


def test_parallel_text_stays_aligned(run_fetch, services, data):
    tagalog = "isa\rdalawa\u2028tatlo\r\n\napat".encode() + b"\xff\n"
    services.add_parallel("TED2020", tl=tagalog, en="one two three\nlost\nfour\n")
    services.add_parallel("QED", tl="isa\n", en="one\ntwo\n")
    assert "differ in length" in run_fetch("--langs", "tl", "--only", "parallel").stderr
    assert read_files(data / "parallel") == {
        "ted2020-tl-en.tl.txt": "isa dalawa tatlo\napat\ufffd\n".encode(),
        "ted2020-tl-en.en.txt": b"one two three\nfour\n",
    }


def test_file_url_in_a_listing_is_rejected(run_fetch, services, data, tmp_path):
    write_file(tmp_path / "private.txt.gz", gzip.compress(b"private\n"))
    services.add_raw("QED", "br", b"")
    services.listings[-1]["url"] = (tmp_path / "private.txt.gz").as_uri()
    assert "not an http" in run_fetch("--only", "raw").stderr
    assert "private" not in (data / "raw/br.txt").read_text()


def test_html_api_response_is_rejected(run_fetch, services):
    services.files["/page"] = b"<html></html>"
    result = run_fetch("--only", "raw", "--opus-url", f"{services.url}/page")
    assert_input_error(result, "not the expected JSON")


def test_unreachable_host_gives_one_error_and_no_directory(run_fetch, tmp_path):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        result = run_fetch(
            "--langs", "br,tl,yo", url=f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        )
    assert_input_error(result, "cannot reach 127.0.0.1")
    assert result.output.count("Error:") == 1
    assert result.output.count("Retrying") == 3  # Once for each service.
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_encoder_checksum_mismatch_is_rejected(run_fetch, services, data, name):
    path = f"/org/tiny/resolve/{COMMIT}/{name}"
    services.files[path] = MODEL[name][::-1]
    assert_input_error(run_fetch("--only", "encoder"), name, "checksum")
    assert not data.exists()
    services.files[path] = MODEL[name]
    run_fetch("--only", "encoder")
    assert read_files(data / "encoders/tiny") == MODEL


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("org/absent", "check --encoder"),
        ("org/keras", "neither model.safetensors nor pytorch_model.bin"),
        ("org/..", "not a valid Hub model ID"),
        ("/some/local/directory", "not a valid Hub model ID"),
    ],
)
def test_invalid_encoder_is_rejected(run_fetch, services, name, expected_message):
    services.add_model("org/keras", {"config.json": b"{}", "tf_model.h5": b"weights"})
    run_fetch("--only", "encoder")
    assert_input_error(run_fetch("--only", "encoder", "--encoder", name), expected_message)


def test_concurrent_fetch_is_rejected(run_fetch, data, short_lease):
    with lock_data_directory(data):
        assert_input_error(run_fetch(), "another fetch")


def test_text_components_require_languages(run_fetch):
    result = run_fetch("--langs", ",")
    assert result.exit_code == 2
    assert "--langs br,tl,yo" in result.stderr


def find_encoder_name(model_id, data_directory):
    location = find_encoder(model_id, data_directory)
    return location.removeprefix(f"{data_directory}/")


def test_encoders_of_two_owners_are_stored_separately(run_fetch, services, data):
    services.add_model("other/tiny", MODEL | {"vocab.txt": b"other\n"})
    for model_id in ("org/tiny", "other/tiny"):
        assert run_fetch("--only", "encoder", "--encoder", model_id).exit_code == 0
    assert read_files(data / find_encoder_name("org/tiny", data)) == MODEL
    assert read_files(data / find_encoder_name("other/tiny", data))["vocab.txt"] == b"other\n"
    assert "already fetched" in run_fetch("--only", "encoder", "--encoder", "Other/Tiny").stdout


@pytest.mark.parametrize(
    ("model_id", "expected"),
    [
        ("we/fetched", "encoders/fetched"),
        ("they/fetched", "they/fetched"),
        ("fetched", "fetched"),
        ("alice/bert-base", "alice/bert-base"),
        ("bert-base", "encoders/bert-base"),
        ("google-bert/bert-base", "encoders/bert-base"),
        ("bob/bert-base", "encoders/bob--bert-base"),
    ],
)
def test_encoder_is_matched_by_its_full_model_id(data, model_id, expected):
    for name in ("fetched", "bert-base", "bob--bert-base"):
        write_file(data / "encoders" / name / "config.json", b"{}")
    entries = {"encoders/fetched": {"settings": {"name": "we/fetched"}, "sources": []}}
    write_file(data / "fetched.json", json.dumps({"format": 1, "parts": entries}).encode())
    assert find_encoder_name(model_id, data) == expected


@pytest.mark.parametrize("shard_count", [1, 2])
def test_pickled_weights_and_sentencepiece_model_are_usable(run_fetch, services, data, shard_count):
    import sentencepiece
    import torch
    from transformers import AutoModel, AutoTokenizer, BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = BertForMaskedLM(config)  # Its input and output embeddings share storage.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["demat mat"] * 9),
        model_writer=(tokenizer_model := io.BytesIO()),
        vocab_size=9,
        minloglevel=2,
    )
    files = {
        "config.json": config.to_json_string().encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "DebertaV2Tokenizer"}',
        "spm.model": tokenizer_model.getvalue(),
    }
    for index in range(shard_count):
        shard = dict([*model.state_dict().items()][index::shard_count])
        torch.save(shard, buffer := io.BytesIO())
        suffix = f"-0000{index + 1}-of-00002" * (shard_count > 1)
        files[f"pytorch_model{suffix}.bin"] = buffer.getvalue()
    if shard_count > 1:
        files["pytorch_model.bin.index.json"] = b"{}"
    services.add_model("org/pickled", files)
    assert run_fetch("--only", "encoder", "--encoder", "org/pickled").exit_code == 0
    directory = data / "encoders/pickled"
    assert not list(directory.glob("pytorch_*"))
    assert "".join(AutoTokenizer.from_pretrained(directory).tokenize("demat")) == "▁demat"
    actual = AutoModel.from_pretrained(directory).state_dict()
    assert all(actual[name].equal(tensor) for name, tensor in model.bert.state_dict().items())
    assert run_fetch("--verify").exit_code == 0


@pytest.mark.parametrize(("is_zip", "reason"), [(True, "other than tensors"), (False, "1.6")])
def test_unsafe_pickle_is_rejected(run_fetch, services, data, tmp_path, is_zip, reason):
    import torch

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save(DirectoryCreator(), buffer := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    services.add_model("org/code", {"pytorch_model.bin": buffer.getvalue()})
    result = run_fetch("--only", "encoder", "--encoder", "org/code")
    assert_input_error(result, "org/code: pytorch_model.bin", reason)
    assert not (tmp_path / "created").exists()
    assert not data.exists()
