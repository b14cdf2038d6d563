"""Refuse a library's release by name, when it is too old or lacks something that one feature needs."""

import contextlib
import sys
from collections.abc import Iterator

from packaging.version import Version


def require(package: str, least: str) -> None:
    """Check the release of a package that has been imported."""
    release = sys.modules[package].__version__
    if Version(release).release < Version(least).release:
        raise ImportError(f"moe_gg needs {package} {least} or later, and this is {release}")


def lacking(package: str, feature: str, cause: object) -> ImportError:
    return ImportError(
        f"moe_gg cannot {feature} with {package} {sys.modules[package].__version__}: {cause}. "
        f"Update moe_gg, or install an earlier {package}"
    )


@contextlib.contextmanager
def internals_of(package: str, feature: str) -> Iterator[None]:
    """Wraps code that uses a package's undocumented names, so that a rename says what it costs."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise lacking(package, feature, error) from error
