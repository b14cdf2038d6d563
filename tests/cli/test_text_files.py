"""`--data`: all of it is read, or what is left out is named."""

import os
from pathlib import Path

import pytest
from tiny_run import arguments, results

from moe_gg.cli import main
from moe_gg.cli.text_files import read_text


@pytest.fixture
def data(tmp_path):
    for name in "data/z", "data/a/b", "data/a/a/c", "elsewhere/d":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[-1])
    return tmp_path / "data"


def test_a_folders_files_come_before_its_subfolders_and_links_are_followed(data, capsys):
    assert read_text([data, data.parent / "elsewhere/d"]) == b"z\nb\nc\nd"
    (data / "more").symlink_to(data.parent / "elsewhere")
    assert read_text([data]) == b"z\nb\nc\nd"
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        (".notes", lambda path: path.write_text("x"), "hidden"),
        ("pipe", os.mkfifo, "not a regular file"),
        ("loop", lambda path: path.symlink_to(path.parent), "already read"),
        ("out", Path.mkdir, "a run's folder"),
    ],
)
def test_what_is_left_out_is_named(data, capsys, name, make, reason):
    make(data / name)
    assert read_text([data], data / "out") == b"z\nb\nc"
    assert capsys.readouterr().out == f"left out of --data ({reason}): '{data / name}'\n"


def test_what_cannot_be_read_is_refused(data):
    with pytest.raises(ValueError, match="--data and --out are both"):
        read_text([data], data)
    (data / "gone").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match="gone"):
        read_text([data])


def test_a_run_on_the_current_folder_does_not_read_its_own_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = arguments(tmp_path)[0]
    for steps in "1", "2":
        assert main(["train", config, "--data", ".", "--steps", steps]) == 0
    (folder,) = Path("runs").iterdir()
    assert len(results(folder)["losses"]) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat.JSONL", '{"text": "one record"}'),
        ("chat.txt", '\ufeff{"text": "a"}\r\n\r\n{"text": "b"}\r\n'),
        ("chat.json", '[\n  {\n    "text": "a"\n  }\n]'),
    ],
)
def test_json_records_are_not_taken_for_text(data, name, text):
    (data / name).write_bytes(text.encode())
    for path in data, data / name:
        with pytest.raises(ValueError, match=f"{name} holds JSON records"):
            read_text([path])


def test_a_projects_own_json_is_text(data):
    (data / "package.json").write_text('{\n  "name": "a"\n}')
    assert b'"name": "a"' in read_text([data])
