"""The constants of library/detections.c, which decodes the output of a `detection` layer."""

from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.interchange.c import text
from nntrainer_cli.ops.detection import OFFSET_RANGE
from nntrainer_cli.tasks.box_decoding import SUPPRESSION_IOU
from nntrainer_cli.tasks.metrics.boxes import MAX_DETECTIONS


def is_detector(node: LayerNode) -> bool:
    return node.type == "detection"


def get_template_values(node: LayerNode) -> dict[str, object]:
    channel_count, height, width = node.output_dims[0]
    return {
        "grid_classes": node.input_dims[0].channel,
        "grid_channels": channel_count,
        "grid_height": height,
        "grid_width": width,
        "max_detections": max(MAX_DETECTIONS, node.label_dims.height),
        "offset_range": OFFSET_RANGE,
        "suppression_iou": text.single(SUPPRESSION_IOU),
    }
