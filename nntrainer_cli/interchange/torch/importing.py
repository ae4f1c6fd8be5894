"""`import` of a PyTorch state dict."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import warn
from nntrainer_cli.formats.safetensors import open_safetensors
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.interchange.compiled import compiled_sections
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.interchange.ir.result import ImportResult, model_and_weights, save_imported
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.interchange.torch.state_dict import map_state_dict


def _create_initial_tensor(weight: Weight) -> ExternalTensor:
    return ExternalTensor.of(weight.initial_values(0, 0, weight.size))


def import_state_dict(
    source: Path, target: Path, force: bool, base: CompiledModel, skip_weights: Collection[str] = ()
) -> ImportResult:
    """A `target` that names a weight file gets just that; any other also gets the compiled model."""
    graph = base.graph
    ini, weights = model_and_weights(target)
    model = None if weights == target else ini
    check_targets([*weight_files(weights), *filter(None, [model])], base, [source], force)
    mapped = map_state_dict(open_safetensors(source)[0], graph, skip_weights)
    fresh = {name: partial(_create_initial_tensor, graph.weights[name]) for name in mapped.fresh}
    files = {}
    if model:
        sections = compiled_sections(base.file, graph, model.resolve().parent)
        sections["Model"].pop("save_best_path", None)
        sections["Model"]["save_path"] = weights.name
        files[model] = ini_bytes(sections, f"Compiled from {base.file.path.name} by 'nntrainer import'.")
    parameters = save_imported(weights, graph, mapped.makers | fresh, files)
    if mapped.unused:
        warn(f"{source}: the model has no place for {', '.join(mapped.unused)}")
    return ImportResult(model, weights, parameters, mapped.fresh, mapped.unused)
