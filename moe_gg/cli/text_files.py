"""The text that `--data` names. Whatever is left out of a folder is reported."""

import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from moe_gg.cli.train import ranks
from moe_gg.cli.train.run_folder import holds_run

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_NAMES_SHOWN = 5
# The start of a JSON list of objects, or of one object on each line.
_RECORDS = re.compile(r'\s*(\[\s*\{\s*"|\{\s*".*\}\s*\n\s*\{\s*")')


def _library() -> Iterator[Path]:
    for parent, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(name for name in folders if name not in _NOT_THE_LIBRARY and name[0] != ".")
        yield from (Path(parent, name) for name in sorted(names) if name.endswith(".py") and name[0] != ".")


def read_utf8(file: Path) -> str:
    """Returns a file's text, and refuses a file that only stands in for it."""
    if file.is_char_device():
        raise ValueError(f"{file} is a device, not a text file")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {file} as UTF-8 text: {error.reason} at byte {error.start}") from error
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{file} is a git-lfs pointer, not the text itself. Run `git lfs pull`")
    return text


def read_file(file: Path) -> str:
    """Returns a file's text, and refuses JSON records, which only wrap the text."""
    text = read_utf8(file)
    if file.suffix.lower() in (".jsonl", ".ndjson") or _RECORDS.match(text):
        raise ValueError(
            f"{file} holds JSON records, whose braces and keys would be taken for text. "
            "Write their texts to a plain file, and give that"
        )
    return text


class _Search:
    """Lists files in a fixed order, a folder's own before its subfolders', through links too."""

    def __init__(self, out: Path | None) -> None:
        self._out = out and os.path.realpath(out)
        self._seen: set[str] = set()
        self.left_out: dict[str, list[Path]] = defaultdict(list)

    def files(self, path: Path) -> Iterator[Path]:
        if os.path.realpath(path) == self._out:
            raise ValueError(f"--data and --out are both {path}; give the run a folder of its own")
        waiting = [path]
        while waiting:
            if not (path := waiting.pop()).is_dir():
                yield path
            elif (real := os.path.realpath(path)) in self._seen:
                self.left_out["already read"].append(path)
            else:
                self._seen.add(real)
                entries = sorted(path.iterdir(), key=lambda entry: (entry.is_dir(), entry.name))
                waiting += reversed([entry for entry in entries if self._wanted(entry)])

    def _wanted(self, entry: Path) -> bool:
        if entry.name.startswith("."):
            reason = "hidden"
        elif entry.is_dir() and (os.path.realpath(entry) == self._out or holds_run(entry)):
            reason = "a run's folder"
        elif entry.exists() and not (entry.is_dir() or entry.is_file()):
            reason = "not a regular file"
        else:
            return True
        self.left_out[reason].append(entry)
        return False


def read_text(paths: Sequence[Path], out: Path | None = None) -> bytes:
    """Joins the named files and those in the named folders. The default is Python's standard library."""
    if not paths:
        return b"\n".join(file.read_bytes() for file in _library())
    search = _Search(out)
    files = [file for path in paths for file in search.files(path)]
    for reason, entries in search.left_out.items():
        more = f" and {len(entries) - _NAMES_SHOWN} more" if len(entries) > _NAMES_SHOWN else ""
        names = ", ".join(repr(str(entry)) for entry in entries[:_NAMES_SHOWN])
        ranks.say(f"left out of --data ({reason}): {names}{more}")
    return "\n".join(map(read_file, files)).encode()
