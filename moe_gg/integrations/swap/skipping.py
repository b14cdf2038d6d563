"""Which experts `skip=` names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

Skip = Iterable[str | int] | str | int


def patterns(skip: Skip) -> tuple[str | int, ...]:
    return (skip,) if isinstance(skip, str | int) else tuple(skip)


def named_in(skip: Skip, names: Sequence[str]) -> set[str]:
    """Return the `names` in which whole dot-separated parts match a pattern. Each pattern must match one."""
    skipped: set[str] = set()
    for pattern in patterns(skip):
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"skip={pattern!r} matches no experts; they have names like {names[0]!r}")
        skipped |= matches
    return skipped
