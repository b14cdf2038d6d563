"""Names the damaged file in a model's folder, which the libraries that read the files do not."""

import contextlib
import json
import pickle
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

_LFS_POINTER = b"version https://git-lfs"

# For each kind of file, the errors that a damaged one causes, and a reader that provokes them again.
_KINDS: dict[str, tuple[tuple[type[Exception], ...], Callable[[Path], object]]] = {
    "*.safetensors": ((SafetensorError,), lambda file: safe_open(file, framework="pt")),
    "*.json": ((json.JSONDecodeError, UnicodeDecodeError), lambda file: json.loads(file.read_text("utf-8"))),
    "pytorch_model*.bin": (
        (pickle.UnpicklingError, EOFError, RuntimeError, OSError),
        lambda file: torch.load(file, "meta", weights_only=True),
    ),
}


@contextlib.contextmanager
def naming_damaged_files(model: str | PathLike[str], **hub: object) -> Iterator[None]:
    """Turns an error in the block into a ValueError that names the file, if one causes that very error."""
    try:
        yield
    except Exception as error:
        for pattern, (errors, read) in _KINDS.items():
            for file in _files(model, pattern, hub) if isinstance(error, errors) else ():
                try:
                    read(file)
                except Exception as again:
                    if str(again) == str(error):
                        raise ValueError(f"{file} {_cause(file, error)}") from error
        raise


def _files(model: str | PathLike[str], pattern: str, hub: dict[str, object]) -> list[Path]:
    offline = hub | {"local_files_only": True, "force_download": False}
    try:
        config = cached_file(model, "config.json", **offline)
    except OSError:
        return []
    return sorted(Path(config).parent.glob(pattern)) if config else []


def _cause(file: Path, error: Exception) -> str:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "is a git-lfs pointer, not the file itself. Run `git lfs pull`"
    reason = str(error).partition("\n")[0].partition(". ")[0] or "it is empty"
    return f"is cut short or damaged ({reason}). Get it again"
