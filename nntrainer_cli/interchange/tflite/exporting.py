"""`export` of a model as TensorFlow Lite."""

from nntrainer_cli.formats.atomic import write_file
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.graph_export import prepare_graph_export
from nntrainer_cli.interchange.tflite.writing.model import write_tflite


def export_tflite(request: ExportRequest, with_preprocessing: bool = False) -> ExportResult:
    export = prepare_graph_export(request, with_preprocessing)
    content = write_tflite(export)
    write_file(request.output, content)
    notes, model = [export.format_advice()], export.model
    if not model.settings.uses_quantization and any(node.layer.quantization for node in model.graph.nodes):
        notes.insert(0, "the file is float32; for int8, add --set model.compute_type=INT8")
    return ExportResult(len(content), "; ".join(filter(None, notes)))
