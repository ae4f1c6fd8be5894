"""`Engine.supports`, which the registry of lowerings answers."""

import importlib
import subprocess
import sys

from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.engines.native.routines import LOWERINGS_BY_OP_MODULE, ROUTINES
from nntrainer_cli.ops.fused import FusedMatMul, Separable
from nntrainer_cli.ops.kernel import Kernel
from tests.support import ROOT, needs_native

pytestmark = needs_native


def test_an_engine_supports_the_ops_that_it_lowers():
    native, numpy = (create_engine(this_machine(name)) for name in ("native", "numpy"))
    assert native.supports(FusedMatMul) and native.supports(Separable)
    assert not native.supports(type("PluginOp", (Kernel,), {}))
    assert not numpy.supports(FusedMatMul)


def test_the_lookup_table_lists_only_modules_that_implement_kernels_of_the_op_module(monkeypatch):
    assert not ROUTINES.supports(type("PluginOp", (Kernel,), {}))  # imports every lowering
    for op_module, modules in LOWERINGS_BY_OP_MODULE.items():
        for module in modules:
            monkeypatch.setattr(ROUTINES, "implementations", {})
            importlib.reload(sys.modules[f"nntrainer_cli.engines.native.lowerings.{module}"])
            assert f"nntrainer_cli.ops.{op_module}" in {
                kernel.__module__ for kernel in ROUTINES.implementations
            }


def test_a_dense_model_imports_no_op_or_lowering_for_images_or_text():
    code = """
import sys
from nntrainer_cli.cli.main import cli
cli(["inspect-memory", "configs/fashion_mlp.ini"], standalone_mode=False)
print(*(name.rpartition(".")[2] for name in sys.modules if ".native.lowerings." in name or "_cli.ops." in name))
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    imported = output.splitlines()[-1].split()
    assert "dense" in imported and not {"channels_last", "convolution", "pooling", "text"} & set(imported)
