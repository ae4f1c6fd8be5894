import os

import pytest


@pytest.fixture(autouse=True)
def skip_disk_flushes(monkeypatch):
    """A killed process loses nothing from the page cache, and real flushes would take most of these tests' time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
