"""The files of `torch.distributed.checkpoint`, read without trusting them."""

import enum
import io
import pickle
import re
import zipfile
from pathlib import Path, PurePath

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from moe_gg.runtime.torch_private import INDEX_PARTS

INDEX = ".metadata"
SHARD = re.compile(r"__\d+_\d+\.distcp")
# No BytesStorageMetadata: torch would unpickle such an entry freely.
_METADATA = "ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties TensorStorageMetadata"
_PARTS_OF_AN_INDEX = {
    "torch": ["Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))],
    "torch.distributed.checkpoint.metadata": _METADATA.split(),
}


def _member(kind: object, name: str) -> enum.Enum:
    """Stands in for `getattr`, by which the first releases of Python 3.11 pickle the member of an enum."""
    if not isinstance(kind, enum.EnumType):
        raise pickle.UnpicklingError(f"it reads the attribute {name}, which is no part of an index")
    return kind[name]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "pathlib":  # Where it was written, on whichever system.
            return PurePath
        if (module, name) == ("builtins", "getattr"):
            return _member
        if name not in (*_PARTS_OF_AN_INDEX.get(module, ()), *INDEX_PARTS.get(module, ())):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of an index")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """Reads tensors only, and calls nothing that the checkpoint names."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / INDEX).open("rb") as file:
            try:
                self._index = index = _IndexUnpickler(file).load()
                entries, self._places = index.state_dict_metadata.values(), list(index.storage_data.items())
                if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in entries):
                    raise ValueError("it lists more than tensors")
                if not all(SHARD.fullmatch(place.relative_path) for _, place in self._places):
                    raise ValueError("it lists files that are not the checkpoint's")
            except Exception as error:  # A damaged pickle can raise anything.
                raise ValueError(f"{INDEX} cannot be read ({error})") from error

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        return self._index

    def verify(self, share: slice) -> None:
        """Checks a share of the tensors. Each is a zip archive, whose checksums `torch.load` ignores."""
        for key, place in self._places[share]:
            with Path(self.path, place.relative_path).open("rb") as file:
                try:
                    file.seek(place.offset)
                    with zipfile.ZipFile(io.BytesIO(file.read(place.length))) as archive:
                        if archive.testzip() is not None:
                            raise ValueError("its checksum differs")
                except Exception as error:  # A damaged archive can raise anything.
                    raise ValueError(f"{key.fqn} in {place.relative_path} is not intact ({error})") from error


class Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # `torch.save` hides the system's reason behind its own failure to close the archive.
            raise error.__context__ or error from None
