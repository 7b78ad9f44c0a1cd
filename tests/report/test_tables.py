import io

from udgraft.report.tables import build_table, print_blocks, print_table


class TerminalBuffer(io.StringIO):
    def isatty(self):
        return True


def test_piped_rows_are_aligned_escaped_and_never_wrapped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table(
        ["Name", "Count", "F1", ""], [["日本\x1b", 1234, 5.0, "x" * 300], ["b", 7, None, ""]]
    )
    print_table(None, [["a", "b"]])
    print_table(None, [])
    assert capsys.readouterr().out.splitlines() == [
        "Name      Count    F1",
        f"日本\\x1b  1,234  5.00  {'x' * 300}",
        "b             7",
        "a  b",
    ]


def test_terminal_table_is_split_to_fit_without_losing_values(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    terminal, values = TerminalBuffer(), range(100, 120)
    print_blocks([build_table("", "", "", ["Key", *"x" * 20], [["[red]", *values]])], terminal)
    rows = [line for line in terminal.getvalue().splitlines() if line.startswith("[red]")]
    assert max(map(len, rows)) <= 40
    assert [int(value) for row in rows for value in row.split()[1:]] == list(values)
