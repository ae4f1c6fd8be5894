"""The guard alone: nothing here opens a socket."""

from pathlib import Path

import pytest

from nntrainer_cli.errors import InputError, RunError
from nntrainer_cli.server.errors import ErrorReporter, HttpError
from nntrainer_cli.server.guard import Guard


def accepts_host(guard, host):
    try:
        return guard.check_sender({b"host": host.encode()}) is None
    except HttpError:
        return False


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_any_but_a_loopback_address_requires_a_key(address):
    with pytest.raises(InputError, match="needs an API key"):
        Guard(address, None)
    guard = Guard(address, "key", ["Models.test"])
    assert accepts_host(guard, "192.0.2.1:8000") and accepts_host(guard, "models.test")
    assert not accepts_host(guard, "other.test")


def test_a_loopback_address_accepts_only_its_own_names():
    guard = Guard("127.0.0.1", None)
    assert all(
        accepts_host(guard, host) for host in ("localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8000")
    )
    others = (
        "",
        "192.0.2.1",
        "localhost.page.test",
        "127.0.0.1.page.test",
        "page.test#@localhost",
        "localhost:x",
    )
    assert not any(accepts_host(guard, host) for host in others)


def test_a_message_has_none_of_the_servers_directories():
    log = []
    reporter = ErrorReporter([Path("/srv/models/a"), Path("runs/b"), Path()], log.append)
    error = InputError("/srv/models/a/model.ini:3: runs/b/x.json, /spool/0.csv in /srv/models/a; my/runs/b/c")
    assert reporter.convert_error(error, {"/spool/0.csv": "t.csv"}).message == (
        "model.ini:3: x.json, t.csv in the model's directory; my/runs/b/c"
    )
    assert "/srv" not in reporter.convert_error(RunError("/srv/other is full"), {}).message
    assert log == ["error: /srv/other is full"]
