"""The worked plug-in, by both routes. Types stay registered, so those runs get processes of their own."""

import os

import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.plugin import load_plugin
from tests.support import ENVIRONMENT, ROOT, nntrainer_process, write_ini

MODEL, PLUGIN = ROOT / "examples" / "plugin.ini", ROOT / "examples" / "plugin.py"


def test_the_example_learns():
    result = nntrainer_process(
        "train", MODEL, "--plugin", PLUGIN, "--plugin", PLUGIN, "--epochs", 1, "--json"
    )
    assert result.json["test"]["accuracy"] > 0.65


def test_an_entry_point_registers_it(tmp_path):
    package = tmp_path / "example-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[nntrainer.plugins]\nexample = examples.plugin\n")
    environment = ENVIRONMENT | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}
    assert nntrainer_process("train", MODEL, "--smoke", "--json", env=environment).json["steps"] == 3


def test_a_model_file_alone_loads_no_code():
    assert "type = prelu: unknown layer type" in nntrainer_process("check", MODEL, status=2).err


def test_a_trainable_layer_before_a_kernel_without_gradient_is_rejected(tmp_path):
    plugin = write_ini(
        tmp_path,
        """
        from nntrainer_cli import plugin

        class Floor(plugin.Kernel):
            def run(self, x, y):
                y[...] = x // 1

        @plugin.register("floor")
        class FloorLayer(plugin.Layer):
            def forward(self, ctx, x):
                return Floor()(x)
        """,
        "floor.py",
    )
    arguments = ["--plugin", PLUGIN, "--plugin", plugin, "--set", "bend.type=floor"]
    assert "[bend] this layer has no gradient" in nntrainer_process("check", MODEL, *arguments, status=2).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"broken.py: cannot load the plug-in"),
        ("def f(:\n", r"broken.py: the plug-in failed to load: SyntaxError: .*line 1"),
        ("\nimport not_installed\n", r"broken.py:2: the plug-in failed to load: ModuleNotFoundError"),
        ("raise SystemExit\n", r"broken.py:1: the plug-in failed to load"),
        (
            "from nntrainer_cli.plugin import *\nregister('mse')(Layer)\n",
            r"broken.py:2: .*'mse' is registered twice",
        ),
    ],
)
def test_a_broken_plugin_is_a_mistake_with_its_place(tmp_path, source, message):
    if source:
        (tmp_path / "broken.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_plugin(tmp_path / "broken.py")
