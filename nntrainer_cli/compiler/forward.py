"""The calls that a schedule starts from: each layer's forward, then the loss."""

from collections.abc import Sequence
from functools import cache

from nntrainer_cli.compiler.options import CompileOptions, Mode
from nntrainer_cli.graph.context import Tokens
from nntrainer_cli.graph.network import Forward
from nntrainer_cli.ops.control import TotalLoss
from nntrainer_cli.ops.kernel import Trace
from nntrainer_cli.ops.loss import RowWeights, SumOfSquares
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import INDEX, Spec, Tensor
from nntrainer_cli.tasks.monitor import select_validation_metrics


def _total(losses: Sequence[tuple[Tensor, float]], guarded: bool) -> Tensor:
    return TotalLoss(tuple(1 / divisor for _, divisor in losses), guarded)(*(total for total, _ in losses))


def _tokens(options: CompileOptions, mode: Mode, rows: int) -> Tokens:
    positions = Tensor.new("positions", "input", Spec((rows,), INDEX))
    if mode != "generate":
        return Tokens(positions)
    parameters = options.parameters
    slots = Tensor.new("slots", "input", positions.spec)
    last = Tensor.new("last", "input", Spec((min(rows, parameters.slot_count),), INDEX))
    needs_lengths = any(node.layer.long_text_threshold for node in options.graph.nodes)
    lengths = Tensor.new("lengths", "input", positions.spec) if needs_lengths else None
    return Tokens(
        positions, slots, parameters.request_cache, parameters.request_recurrent_state, last, lengths, {}
    )


def _trace_class_weights(options: CompileOptions, traced: Forward, schedule: Schedule) -> None:
    """Add `weighted_loss`, and `row_weightsN` for each label that has class weights."""
    losses = list(traced.losses)
    for index, node in enumerate(options.graph.labels):
        if "class_weights" not in node.weights:
            continue
        label, position = traced.targets[node.name], traced.loss_spans[node.name].start
        total, divisor = losses[position]
        loss_call = next(call for call in schedule.calls if total in call.outputs)
        with schedule.trace.at(node.name, "forward"):
            row_weights = RowWeights()(label, options.parameters.present(node.weights["class_weights"]))
            losses[position] = loss_call.kernel(*loss_call.inputs[:2], row_weights), divisor
        schedule.results[f"row_weights{index}"] = row_weights
    if losses != traced.losses:
        with schedule.trace.at("", "forward"):
            schedule.results["weighted_loss"] = _total(losses, False)


def _replace_losses(options: CompileOptions, traced: Forward, schedule: Schedule) -> None:
    """Give each head whose task has a loss of its own that loss, with its input buffers and results."""
    for index, task in enumerate(options.model.tasks):
        if not task.replaces_loss:
            continue
        name = task.head.node.name
        position = traced.loss_spans[name].start
        total, divisor = traced.losses[position]
        loss_call = next(call for call in schedule.calls if total in call.outputs)
        with schedule.trace.at(name, "forward"):
            loss = task.trace_loss(loss_call.inputs, options.model.settings)
        traced.losses[position] = loss.total, divisor
        schedule.input_buffers += loss.labels
        schedule.results |= {f"{key}{index}": tensor for key, tensor in loss.results.items()}


def _trace_heads(options: CompileOptions, mode: Mode, traced: Forward, schedule: Schedule) -> None:
    """Add each label's results. Validation keeps an output only if one of its metrics reads it."""
    model = options.model
    for index, (node, task) in enumerate(zip(model.graph.labels, model.tasks, strict=True)):
        metrics = select_validation_metrics(task, model.monitored) if mode == "eval" else ()
        is_calibrated = mode == "eval" and task.needs_calibration and model.caches_features
        if mode == "score" or is_calibrated or any(metric.reads_outputs for metric in metrics):
            inputs = [traced.values[name][output] for name, output in node.inputs]
            with schedule.trace.at(node.name, "forward"):
                schedule.results[f"scored{index}"] = task.trace_scored(traced.values[node.name][0], inputs)
    for index, (node, task) in enumerate(zip(model.graph.labels, model.tasks, strict=True)):
        with schedule.trace.at(node.name, "forward"):
            counters = task.trace_counters(traced.values[node.name][0], traced.targets[node.name])
            if len(model.tasks) > 1 and (terms := traced.losses[traced.loss_spans[node.name]]):
                counters["head_loss"] = _total(terms, False)
        schedule.results |= {f"{name}{index}": tensor for name, tensor in counters.items()}
    if mode == "eval":
        _trace_class_weights(options, traced, schedule)


def trace_forward(
    options: CompileOptions, mode: Mode, rows: int, choices: Sequence[bool] = (), tokens_per_row: int = 0
) -> Schedule:
    """Trace the model for `rows` samples. Padded texts get a capacity of `rows * tokens_per_row` tokens, unless
    that is 0. As far as the mode and the model have them, the results are:

    - `loss`, summed over the samples, and `penalty`, the regularisers' terms.
    - `output0`, `output1`... when inferring, and `logits` when generating.
    - For label number N: `scoredN`, the output that it is compared with; `head_lossN`, its part of the loss if there
      are several labels; and the counters of its task, such as `correctN`.
    """
    graph, parameters = options.graph, options.parameters
    training = mode in ("train", "accumulate", "apply", "train features")
    schedule = Schedule(Trace(parameters.step, choices), training)
    if mode == "apply":
        return schedule
    whole = options.model.signature.indices, options.class_labels
    tokens = _tokens(options, mode, rows) if graph.rows_are_tokens else None
    layers_train = training and not options.inference_layers
    present = cache(parameters.present)
    traced = graph.trace(
        schedule.trace,
        rows,
        layers_train,
        parameters.dtype,
        present,
        *whole,
        tokens,
        tokens_per_row,
        options.shared_batch_size if training else 0,
    )
    traced.inputs += (
        filter(None, (tokens.positions, tokens.slots, tokens.last, tokens.lengths)) if tokens else ()
    )
    schedule.input_buffers = traced.inputs
    if mode == "generate":
        schedule.results = {"logits": traced.values[graph.labels[0].name][0]}
        return schedule
    if mode == "infer":
        outputs = [y for node in graph.outputs for y in traced.values[node.name]]
        schedule.results = {f"output{index}": y for index, y in enumerate(outputs)}
        return schedule
    schedule.input_buffers, schedule.losses = traced.inputs + traced.labels, traced.losses
    _replace_losses(options, traced, schedule)
    _trace_heads(options, mode, traced, schedule)
    with schedule.trace.at("", "forward"):
        schedule.results["loss"] = _total(traced.losses, training)
        if penalised := [weight for weight in graph.weights.values() if weight.trainable and weight.l2norm]:
            squares = [
                SumOfSquares()(
                    (parameters.present if w.name in parameters.encodings else parameters.stored)(w)
                )
                for w in penalised
            ]
            schedule.results["penalty"] = TotalLoss(tuple(w.l2norm / 2 for w in penalised), False)(*squares)
    return schedule
