"""Each checkpoint is written once, and copied for a test that damages it."""

import functools
import shutil

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives a layout's folder, with `packed` and `decoded` in it."""
    published = pytest.importorskip("published")
    return functools.cache(lambda layout: published.write(tmp_path_factory.mktemp(layout), layout))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda layout, kind="packed": shutil.copytree(checkpoint(layout) / kind, tmp_path / kind)
