"""Where every import ends: sections are compiled as a model file, and saved with a tensor for each weight."""

import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import nntrainer_cli.layers  # noqa: F401  (adds the built-in types to LAYERS)
from nntrainer_cli.config.model_file import ModelFile, read_model_file
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, InternalError
from nntrainer_cli.formats.atomic import remove_file, transaction, write_file
from nntrainer_cli.formats.weights import save_weights
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.files import WEIGHT_SUFFIXES
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.interchange.ir.tensors import ExternalTensor
from nntrainer_cli.jobs.persistence.previous import retire_model, retire_weights
from nntrainer_cli.ops.tensor import Array

#: What gives each weight's tensor, by `layer:role`. Each is called when its turn comes, so one is held at a time.
Makers = Mapping[str, Callable[[], ExternalTensor]]


@dataclass
class ImportResult:
    model: Path | None
    weights: Path
    parameters: int
    #: Of a state dict: the weights that it did not give, and the tensors that found no place.
    fresh: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    #: The largest difference from the outputs of the format's own runtime, if they were compared.
    max_difference: float | None = None
    #: The name of that runtime.
    peer_name: str = ""
    #: The `compute_type` under which they were compared.
    compared_compute_type: str | None = None


class Described(NamedTuple):
    content: bytes
    file: ModelFile
    graph: NetworkGraph


def model_and_weights(target: Path) -> tuple[Path, Path]:
    """The model file and the weights that `-o` stands for: in a directory, or beside each other."""
    if target.suffix.lower() == ".ini":
        return target, target.with_suffix(".safetensors")
    if target.suffix.lower() in WEIGHT_SUFFIXES:
        return target.with_suffix(".ini"), target
    if target.suffix.lower() in (".onnx", ".tflite") or target.is_file():
        raise InputError(f"{target}: expected a directory, or the name of an .ini, .safetensors or .bin file")
    return target / "model.ini", target / "model.safetensors"


def compile_sections(
    sections: Mapping[str, Mapping[str, object]], origin: Path | str, comment: str = ""
) -> Described:
    """The layers' own checks apply to an imported model as to a written one. A key without a value is left out."""
    texts = {name: {k: str(v) for k, v in keys.items() if v != ""} for name, keys in sections.items()}
    content = ini_bytes(texts, comment)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.ini"
        path.write_bytes(content)
        try:
            file = read_model_file(path)
            graph = NetworkGraph(file)
            graph.finalize()
        except InputError as error:
            cause = error.format_message(with_location=False)
            raise InputError(f"{origin}: cannot be made a model: {cause}") from None
    return Described(content, file, graph)


def save_imported(
    path: Path,
    graph: NetworkGraph,
    makers: Makers,
    files: Mapping[Path, bytes | None],
    preprocessing: Preprocessing | None = None,
) -> int:
    """The weights and the other files, all or none. Returns the number of values.

    A weight without a maker is left to the `weights` of [Model]. A file whose content is None is removed.
    """

    def chunks(name: str) -> Iterable[Array]:
        tensor, weight = makers[name](), graph.weights[name]
        if math.prod(tensor.shape) != weight.size:
            raise InternalError(f"the import gave {tensor.shape} for '{name}' of shape {weight.shape}")
        return tensor.chunks()

    others = {name for name, weight in graph.weights.items() if weight.saved and name not in makers}
    if others and not graph.settings.weights:
        raise InternalError(f"the import gave nothing for {sorted(others)}")
    with transaction():
        retire_weights(path)
        save_weights(
            path, graph, chunks, preprocessing.to_record() if preprocessing else None, leave_out=others
        )
        for other, content in files.items():
            if other.suffix.lower() == ".ini":
                retire_model(other)
            if content is None:
                remove_file(other)
            else:
                write_file(other, content)
    return sum(graph.weights[name].size for name in makers)
