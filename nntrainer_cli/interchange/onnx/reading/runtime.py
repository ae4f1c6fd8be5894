"""ONNX Runtime, which an import is compared with."""

from collections.abc import Mapping

from onnx import ModelProto

from nntrainer_cli.interchange.ir.verify import Peer
from nntrainer_cli.ops.tensor import Array

_FATAL_ONLY = 4


def onnx_runtime(model: ModelProto) -> Peer:
    def run(feeds: Mapping[str, Array]) -> list[Array]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = 1  # it cannot do without a thread that the system rejects
        # The graph as it is written: the runtime's own rewrites may round in another way.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        runtime = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return list(runtime.run(None, feeds))

    return Peer("ONNX Runtime", "onnxruntime", run)
