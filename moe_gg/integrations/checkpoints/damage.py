"""Find a model's files, and name a damaged one, which the libraries that read the files do not."""

import contextlib
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from moe_gg.integrations.checkpoints.layouts import DAMAGED

_LFS_POINTER = b"version https://git-lfs"


def find_file(path: str | PathLike[str], name: str, hub: Mapping[str, object]) -> Path | None:
    """Return one file of a folder or of a repository on the hub, if it has that file."""
    from transformers.utils import cached_file

    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = cached_file(path, name, **quiet, **hub)
    return None if found is None else Path(found)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_text("utf-8-sig"))}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is cut short or damaged ({error}). Get it again") from error


def weight_files(path: str | PathLike[str], hub: Mapping[str, object]) -> list[str]:
    single = find_file(path, "model.safetensors", hub)
    index = None if single else find_file(path, "model.safetensors.index.json", hub)
    names = sorted({*read_json(index).get("weight_map", {}).values()}) if index else ["model.safetensors"]
    files = {name: find_file(path, name, hub) for name in names}
    if missing := [name for name in names if files[name] is None]:
        raise ValueError(f"{path} has no {missing[0]}")
    return [*map(str, files.values())]


def check_unquantised(path: str | PathLike[str], hub: Mapping[str, object]) -> None:
    """Refuse fp8 codes that the config does not mention, since transformers takes them for weights."""
    from safetensors import safe_open

    try:
        files = weight_files(path, {**hub, "local_files_only": True, "force_download": False})
    except (ValueError, OSError):  # It was loaded from files of another kind.
        return
    opened = [safe_open(file, framework="pt") for file in files]
    dtypes = {key: file.get_slice(key).get_dtype() for file in opened for key in file.keys()}
    codes = [key for key, dtype in dtypes.items() if dtype.startswith("F8")]
    if codes and any(key.endswith(("_scale", "_scale_inv", ".scale")) for key in dtypes):
        raise ValueError(
            f"{codes[0]} is stored as fp8, but config.json has no quantization_config. {DAMAGED}"
        )


def _kinds() -> dict[str, tuple[tuple[type[Exception], ...], Callable[[Path], object]]]:
    """For each kind of file, give the errors that a damaged one causes, and a reader that provokes them."""
    from safetensors import SafetensorError, safe_open

    return {
        "*.safetensors": ((SafetensorError,), lambda file: safe_open(file, framework="pt")),
        "*.json": (
            (json.JSONDecodeError, UnicodeDecodeError),
            lambda file: json.loads(file.read_text("utf-8")),
        ),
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
        for pattern, (errors, read) in _kinds().items():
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
        config = find_file(model, "config.json", offline)
    except OSError:
        return []
    return sorted(config.parent.glob(pattern)) if config else []


def _cause(file: Path, error: Exception) -> str:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return "is a git-lfs pointer, not the file itself. Run `git lfs pull`"
    reason = str(error).partition("\n")[0].partition(". ")[0] or "it is empty"
    return f"is cut short or damaged ({reason}). Get it again"
