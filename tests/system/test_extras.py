"""The error for a missing optional package."""

import sys
import tomllib

import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.system.extras import EXTRA_BY_MODULE, import_extra, require_extra
from tests.support import ROOT


@pytest.mark.parametrize("module", EXTRA_BY_MODULE)
def test_the_command_installs_the_package_from_the_source_directory(module, monkeypatch):
    extra = EXTRA_BY_MODULE[module]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    distribution = {"PIL": "pillow"}.get(module, module).replace("_", "-")
    assert distribution in " ".join(project["optional-dependencies"][extra]).replace("_", "-")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError) as caught:
        require_extra(module)
    assert f'pip install ".[{extra}]"' in str(caught.value)


def test_a_package_that_fails_to_load_gives_the_cause(tmp_path, monkeypatch):
    (tmp_path / "soundfile.py").write_text("raise OSError('libsndfile not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "soundfile", raising=False)
    with pytest.raises(InputError, match=r"soundfile cannot be loaded \(libsndfile not found\)"):
        import_extra("soundfile")
