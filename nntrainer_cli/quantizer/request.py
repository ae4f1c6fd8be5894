"""What `quantize` is asked to do, the layers that this keeps in float32, and why it may be impossible."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import suggest
from nntrainer_cli.graph.backbone import answers_to
from nntrainer_cli.graph.int8 import INT8_WEIGHTS
from nntrainer_cli.quantizer.editable import EditableModel
from nntrainer_cli.quantizer.extrapolation import find_linear_path


@dataclass(frozen=True)
class QuantizeRequest:
    output_directory: Path
    #: The float32 weights. The default is those that `infer` uses.
    weights: Path | None = None
    #: Of quantization-aware training.
    epochs: int | None = None
    learning_rate: float | None = None
    #: The default depends on the cost of a sample.
    calibration_samples: int | None = None
    #: Patterns of layer names.
    keep_float: tuple[str, ...] = ()
    #: Whether the last layers stay in float32 and trainable.
    float_head: bool = False
    force: bool = False
    plugins: tuple[Path, ...] = ()
    check_memory: bool = False


def find_obstacles(model: CompiledModel, request: QuantizeRequest) -> Iterator[str]:
    """Yield each reason why `model` cannot be quantized as requested, as far as its model file tells."""
    graph = model.graph
    if model.graph.has_int8_layers:
        yield "it computes in int8 already; quantize the float32 model that it was made from"
    if graph.rows_are_tokens:
        yield "it is a language model; 'nntrainer export --quantize Q8_0' stores its weights in 8 bits"
    if not any(node.type in INT8_WEIGHTS for node in graph.nodes):
        yield "it has no convolution and no dense layer, which are the layers that gain from int8"
    if "train" not in model.data.split_names:
        yield "it has no [train_set] to calibrate on; add one, or --set train_set.type=TYPE --set train_set.path=PATH"
    elif not graph.labels and model.data.training_section and model.data.training_section.valid_split:
        yield "'valid_split' needs labels; set 'loss' in [Model], or --unset train_set.valid_split"
    for option, is_given in (("--epochs", request.epochs), ("--float-head", request.float_head)):
        if is_given and not graph.labels:
            yield f"{option} needs a loss to train on; set 'loss' in [Model]"
    if request.learning_rate and not request.epochs:
        yield "--learning-rate needs --epochs"
    for pattern in request.keep_float:
        if not any(answers_to(node, pattern.lower()) for node in graph.written):
            names = [node.name for node in graph.written if not node.origin]
            yield f"--keep-float {pattern} matches no layer; {suggest(pattern, names)}"


def find_head_layers(model: EditableModel) -> set[str]:
    """Return the last convolution or dense layer before each output, and all the sections after those."""
    readers, ordered = model.get_readers(), model.sort_layers()
    precedes_matrix: set[str] = set()
    for section in reversed(ordered):
        if any(each.has_matrix or each.name in precedes_matrix for each in readers[section.name]):
            precedes_matrix.add(section.name)
    names: set[str] = set()
    for section in ordered:
        is_last_matrix = section.has_matrix and section.name not in precedes_matrix
        if is_last_matrix or any(source.name in names for source in section.inputs):
            names.add(section.name)
    return names


def find_kept_layers(
    model: EditableModel, request: QuantizeRequest, extrapolates: bool = False
) -> dict[str, str]:
    """Return the sections that stay in float32 although they may have int8 kernels, each with the reason."""
    linear_names = find_linear_path(model) if extrapolates else ()
    reasons = dict.fromkeys(linear_names, "it extrapolates a trend, where int8 would saturate")
    if request.float_head:
        reasons |= dict.fromkeys(find_head_layers(model), "--float-head")
    for name, section in model.layers.items():
        for pattern in request.keep_float:
            nodes = (section.node, *section.merged_nodes)
            if fnmatchcase(name, pattern.lower()) or any(answers_to(node, pattern.lower()) for node in nodes):
                reasons[name] = "--keep-float"
    kept_by_scope = {model.layers[name].scope: name for name in reasons}
    for name, section in model.layers.items():
        if section.scope in kept_by_scope:
            reasons.setdefault(name, f"it shares its weights with '{kept_by_scope[section.scope]}'")
    return reasons
