"""The table through which `LAYERS` imports the built-in layers."""

from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.layers import MODULE_BY_TYPE


def test_the_table_names_the_module_of_every_built_in_type():
    modules = {name: cls.__module__.rpartition(".") for name, cls in LAYERS.classes.items()}
    built_in = {
        name: module for name, (package, _, module) in modules.items() if package == "nntrainer_cli.layers"
    }
    assert built_in == MODULE_BY_TYPE
