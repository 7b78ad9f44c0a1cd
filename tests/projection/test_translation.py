import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizer

from support import assert_input_error, run_udgraft
from udgraft.projection.translation import KEY_VARIABLE, parse_numbered_lines

LINES = [f"sentence {index}" for index in range(45)]


class ChatHandler(BaseHTTPRequestHandler):
    """Translates into upper case. The server's attributes inject faults."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers, body))
        lines = body["messages"][-1]["content"].upper().splitlines()
        choice = {"message": {"content": "\n".join(server.transform_lines(lines))}}
        status = server.statuses.pop(0) if server.statuses else 200
        if status is None:  # Drop the connection.
            return
        if server.filter_status and any(line.endswith(" 7") for line in lines):
            status, choice["finish_reason"] = server.filter_status, "content_filter"
        self.send_response(status)
        self.end_headers()
        response = {"choices": [choice]} if status == 200 else {"error": server.error_body}
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr("udgraft.io.http.RETRY_DELAYS_SECONDS", (0,))
    with HTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.requests, server.statuses, server.transform_lines = [], [], list
        server.filter_status, server.error_body = None, ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_translate(tmp_path):
    def run_command(lines, *options):
        (tmp_path / "in.txt").write_text("\n".join(lines) + "\n")
        files = [tmp_path / "in.txt", "--cache", tmp_path / "cache.db"]
        return run_udgraft("project", "translate", *files, *options)

    return run_command


@pytest.fixture
def run_chat(run_translate, server):
    endpoint = ["--endpoint", f"http://127.0.0.1:{server.server_port}/v1", "--model", "mock"]
    return lambda lines, *options: run_translate(lines, "--from=ky", "--to=tr", *endpoint, *options)


def test_line_order_is_preserved_and_translations_are_cached(
    run_chat, server, monkeypatch, tmp_path
):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    lines = ["", *LINES, "", LINES[0]]
    assert run_chat(lines).stdout.splitlines() == [line.upper() for line in lines]
    path, headers, body = server.requests[0]
    assert (path, body["model"]) == ("/v1/chat/completions", "mock")
    assert headers["Authorization"] == "Bearer secret"
    assert headers["User-Agent"].startswith("udgraft")
    assert "into Turkish" in body["messages"][0]["content"]
    assert b"secret" not in (tmp_path / "cache.db").read_bytes()
    assert run_chat(lines[::-1]).stdout.splitlines() == [line.upper() for line in lines[::-1]]
    assert len(server.requests) == 3
    run_chat(lines[:2], "--to=kk")
    assert len(server.requests) == 4


def test_missing_response_line_does_not_shift_other_lines(run_chat, server):
    def drop_line_and_renumber(lines):
        texts = [line.partition(" ")[2] for line in lines if not line.endswith(" 7")]
        return ["Here you are:", *(f"{index}. {text}" for index, text in enumerate(texts, 1))]

    server.transform_lines = drop_line_and_renumber
    result = run_chat(LINES)
    assert result.stdout.splitlines() == [line.upper() * (line != LINES[7]) for line in LINES]
    assert "left blank: line 8\n" in result.stderr


def test_translation_split_over_two_lines_is_rejected(run_chat, server):
    server.transform_lines = lambda lines: [line.replace("E 1", "E\n1") for line in lines]
    assert run_chat(LINES[:3]).stdout.splitlines() == ["SENTENCE 0", "", "SENTENCE 2"]
    assert_input_error(run_chat(LINES[10:13]), "no usable translation")


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("1. a\n2. b\n\nI hope this helps.", ["a", "b"]),
        ("```text\n1. a\n\n2. b\n```\nNotes:\n1. on a", ["a", "b"]),
        ("<think>\n1. plan\n</think>\n1. a\n2. b", ["a", "b"]),
        ("1. plan\n</think>\n1. a\n2. b", ["a", "b"]),
        ("<think>\n1. draft\n2. draft", []),
        ("1. a\n\ncontinued\n2. b", []),
    ],
)
def test_reasoning_blocks_and_closing_remarks_are_ignored(completion, expected):
    assert parse_numbered_lines(completion, 2) == expected


def test_transient_errors_are_retried_and_the_run_resumes(run_chat, server):
    server.statuses = [429, 200, 503, 503]
    assert_input_error(run_chat(LINES), "503", "resumes")
    server.statuses = [401]
    assert_input_error(run_chat(LINES), KEY_VARIABLE)
    server.statuses = [None]
    result = run_chat(LINES)
    assert "25 lines to translate; 20 are cached" in result.stderr
    assert result.stdout.splitlines() == [line.upper() for line in LINES]


@pytest.mark.parametrize(
    ("statuses", "body"),
    [([403], "browser check"), ([429], "insufficient_quota"), ([400, 400], "unknown model")],
)
def test_permanent_errors_show_the_response_body(run_chat, server, monkeypatch, statuses, body):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    server.statuses, server.error_body = [*statuses], body
    result = run_chat(LINES)
    assert_input_error(result, body)
    assert KEY_VARIABLE not in result.stderr
    assert len(server.requests) == len(statuses)


@pytest.mark.parametrize("status", [200, 400])
def test_content_filter_blanks_only_the_filtered_line(run_chat, server, status):
    server.filter_status = status
    lines = run_chat(LINES[:10]).stdout.splitlines()
    assert lines == [line.upper() * (line != LINES[7]) for line in LINES[:10]]


def test_modified_translations_require_overwrite(run_chat, tmp_path):
    (tmp_path / "out.txt").write_text("corrected")
    assert_input_error(run_chat(LINES, "-o", tmp_path / "out.txt"), "--overwrite")
    assert run_chat(LINES, "-o", tmp_path / "out.txt", "--overwrite").exit_code == 0


def test_hugging_face_model_translates_lines(run_translate):
    languages = ["--from=en", "--to=de", "--prefix=translate English to German: "]
    lines = ["The house is small.", "", "word " * 600, "I see a dog."]
    result = run_translate(lines, "--model", "google-t5/t5-small", *languages)
    assert result.stdout.splitlines() == ["Das Haus ist klein.", "", "", "Ich sehe einen Hund."]


def test_multilingual_model_receives_both_language_tokens(run_translate, tmp_path, monkeypatch):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a"]
    tokenizer = NllbTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    tokenizer.save_pretrained(tmp_path / "model")
    options = ["--model", tmp_path / "model", "--from=kir_Cyrl"]
    # There are no weights yet, so this error must precede their loading.
    assert_input_error(run_translate(["a"], *options, "--to=bre_Latn"), "no language 'bre_Latn'")

    shape = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": len(tokenizer)}
    M2M100ForConditionalGeneration(M2M100Config(**shape)).save_pretrained(tmp_path / "model")
    arguments = {}

    def echo_input(model, input_ids, forced_bos_token_id, **options):
        arguments.update(input_ids=input_ids[0].tolist(), first_token_id=forced_bos_token_id)
        return input_ids

    monkeypatch.setattr(M2M100ForConditionalGeneration, "generate", echo_input)
    assert run_translate(["a a"], *options, "--to=tur_Latn").stdout == "a a\n"
    assert tokenizer.convert_tokens_to_ids("kir_Cyrl") in arguments["input_ids"]
    assert tokenizer.convert_tokens_to_ids("tur_Latn") == arguments["first_token_id"]
    assert_input_error(run_translate(["a"], *options, "--to=tr"), "no language 'tr'")
