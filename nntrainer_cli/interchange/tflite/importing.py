"""`import` of a TensorFlow Lite model."""

from pathlib import Path

from nntrainer_cli.data.pixel_scale import PixelScale
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.ir.result import ImportResult, model_and_weights
from nntrainer_cli.interchange.ir.saving import save_converted
from nntrainer_cli.interchange.metadata import METADATA_KEY, parse_metadata
from nntrainer_cli.interchange.tflite.file import read_tflite
from nntrainer_cli.interchange.tflite.model import convert, warn_of_codes
from nntrainer_cli.interchange.tflite.pixel_scale import find_pixel_scale
from nntrainer_cli.interchange.tflite.runtime import create_litert_peer, create_micro_peer


def import_tflite(
    source: Path,
    target: Path,
    force: bool,
    verify: bool = False,
    no_verify: bool = False,
    pixel_scale: PixelScale | None = None,
) -> ImportResult:
    """As `import_onnx`, with TFLite Micro for the comparison of an int8 file, and LiteRT for any other."""
    model, weights = model_and_weights(target)
    graph = read_tflite(source)
    check_targets([model, *weight_files(weights)], None, [source], force)
    # NNTrainer's format cannot hold int8 layers.
    converted = convert(graph, channels_first=True, keeps_roundings=weights.suffix.lower() != ".bin")
    converted.notes = ["Images enter and leave with their channels first, as C:H:W.", *warn_of_codes(graph)]
    if metadata := graph.read_metadata(METADATA_KEY):
        converted.preprocessing = parse_metadata(metadata, source)
    stated = find_pixel_scale(graph) if converted.get_image_feed() and not pixel_scale else None
    converted.record_pixel_scale(pixel_scale, stated, source)
    peers = (None, None) if no_verify else (create_litert_peer(graph), create_micro_peer(graph))
    return save_converted(converted, source, model, weights, peers[0], verify, peers[1])
