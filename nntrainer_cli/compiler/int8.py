"""`compute_type = INT8`: replaces the float calls between `FakeQuantize` markers by int8 calls."""

from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.int8_rewriter import Codes, Int8Rewriter, StaysFloatError
from nntrainer_cli.compiler.int8_rules import NO_KERNEL, RULES, quantize
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.graph.int8 import find_adapted_layers
from nntrainer_cli.ops.embedding import ToIndices
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule


def _keep_float(rewriter: Int8Rewriter, call: Call) -> None:
    """An augmentation only moves pixels, so the int8 layers after it see its input's quantization in training too."""
    node = rewriter.options.graph.by_name.get(call.layer)
    if node and isinstance(call.kernel, ToIndices) and call.inputs[0].buffer in rewriter.values:
        raise node.layer.error(
            None, "reads indices that int8 rounding would change; remove the 'quantization' keys before it"
        )
    rewriter.keep(call)
    if node and node.layer.moves_pixels and call.reads and call.writes:
        codes, y = rewriter.values.get(call.reads[0].buffer), call.writes[0]
        if isinstance(codes, Codes):
            rewriter.values[y.buffer] = quantize(y, codes.quantization)


def lower_to_int8(schedule: Schedule, options: CompileOptions) -> dict[Call, str]:
    """Rewrite the forward calls of `schedule`. Return the reason for each call that stays in float32."""
    adapted = find_adapted_layers(options.graph.nodes)
    rewriter, reasons = Int8Rewriter(schedule, options, adapted), {}
    for call in schedule.restart():
        if call in rewriter.fused_calls:
            continue
        with schedule.trace.at(call.layer, call.phase):
            try:
                if call.layer in adapted:
                    raise StaysFloatError(f"the LoRA adapter of '{adapted[call.layer]}' trains through it")
                if type(call.kernel) not in RULES or call.layer not in options.graph.by_name:
                    raise StaysFloatError(NO_KERNEL)
                RULES[type(call.kernel)](rewriter, call)
            except StaysFloatError as error:
                reasons[call] = str(error)
                _keep_float(rewriter, call)
    rewriter.dequantize(tensor.buffer for tensor in schedule.results.values())
    schedule.drop_dead_calls()
    options.parameters.store_if_read({x.buffer for call in schedule.calls for x in call.reads})
    return reasons


def find_float_layers(model: CompiledModel) -> dict[str, str]:
    """Return the sections of an INT8 model that compute in float32 when it infers, each with the reason."""
    graph = model.graph
    parameters = Parameters(graph.weights.values(), "float32", None, training=False)
    options = CompileOptions(model, parameters, create_engine(this_machine("numpy")))
    schedule = trace_forward(options, "infer", 2)
    schedule.drop_dead_calls()
    reasons = lower_to_int8(schedule, options)
    variables = {tensor.buffer for tensor in schedule.input_buffers}
    layers: dict[str, str] = {}
    for call in schedule.calls:
        if not any(x.buffer in variables for x in call.reads):
            continue
        variables.update(y.buffer for y in call.writes)
        if call in reasons:
            name = graph.by_name[call.layer].origin or call.layer
            if name not in layers or reasons[call] == NO_KERNEL:
                layers[name] = reasons[call]
    return layers
