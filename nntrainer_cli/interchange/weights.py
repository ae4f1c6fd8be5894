"""`export` of the weights alone, as .bin or .safetensors."""

from collections.abc import Iterable

from nntrainer_cli.formats.atomic import transaction
from nntrainer_cli.formats.sources import source_chunks
from nntrainer_cli.formats.weights import save_weights, weight_files
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.jobs.persistence.previous import retire_weights
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.quantization.mixtures import reject_mixture


def export_weights(request: ExportRequest, quantize: str | None = None) -> ExportResult:
    """`quantize` is the type to store the weights in; by default the one that the model declares."""
    reject_mixture(quantize)
    request = request.resolve_weights()
    request.reserve_targets(weight_files(request.output))
    graph = request.model.graph
    sources, preprocessing = request.read_weights()

    def get_chunks(name: str) -> Iterable[Array]:
        return source_chunks(sources[name], graph.weights[name].size)

    with transaction():
        retire_weights(request.output)
        save_weights(request.output, graph, get_chunks, preprocessing.to_record(), storage=quantize)
    weight_type, activation_type = graph.settings.model_tensor_type
    advice = (
        "the file loads into the model as it is. To hold the weights at this size in memory too, set "
        f"'model_tensor_type = {quantize}-{activation_type}' in [Model]"
    )
    return ExportResult(request.output.stat().st_size, "" if quantize in (None, weight_type) else advice)
