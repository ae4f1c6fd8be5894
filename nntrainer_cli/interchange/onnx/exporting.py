"""`export` of a model as ONNX."""

from nntrainer_cli.formats.atomic import write_file
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.interchange.graph_export import prepare_graph_export
from nntrainer_cli.interchange.onnx.writing.model import onnx_model


def export_onnx(request: ExportRequest, with_preprocessing: bool = False) -> ExportResult:
    export = prepare_graph_export(request, with_preprocessing)
    content = onnx_model(export).SerializeToString()
    write_file(request.output, content)
    return ExportResult(len(content), export.format_advice())
