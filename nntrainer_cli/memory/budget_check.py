"""Saying that a run does not fit, and what would."""

from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import BudgetError
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.memory.process import available_bytes, rss_bytes


def check_budget(plan: Plan) -> None:
    if not plan.fits:
        budget_bytes = plan.memory_options.budget_bytes or 0
        raise _rejection(
            plan, f"the run does not fit a budget of {format_size(budget_bytes)} ({budget_bytes} bytes)"
        )


def check_machine(plan: Plan) -> None:
    """Reject a plan that the device, the machine or the cgroup has no room for."""
    device = plan.engine.target.device
    if device and plan.device_bytes > device.memory_bytes:
        needs = f"the run needs {format_size(plan.device_bytes)} on '{device.name}'"
        raise _rejection(plan.smallest(), f"{needs}, which has {format_size(device.memory_bytes)}")
    available, needed = available_bytes(), plan.host_bytes
    if available is not None and needed > (capacity := available + rss_bytes()):
        shortage = (
            f"the run needs {format_size(needed)}, and only {format_size(capacity)} of memory is available"
        )
        raise _rejection(plan.smallest(), shortage)


def _rejection(smallest: Plan, headline: str) -> BudgetError:
    layout = smallest.layout
    minimum = layout.predicted_peak_rss_bytes
    lines = [
        f"{headline}. The minimum is {format_size(minimum)}: --memory-budget {minimum}",
        f"Of that, {format_size(layout.arena_bytes)} is the arena and {format_size(minimum - layout.arena_bytes)} "
        "the process around it. What would lower it:",
        *(f"  - {change}" for change in _changes(smallest)),
    ]
    return BudgetError("\n".join(lines), minimum)


def _text_changes(plan: Plan) -> list[str]:
    settings, changes = plan.model.settings, []
    if "generate" in plan.workload.modes:
        changes.append("a lower --max-tokens or --context-length, or a shorter prompt")
        if plan.workload.slot_count > 1:
            changes.append(
                f"a lower --batch-size than {plan.workload.slot_count}: each sequence has a KV cache"
            )
    else:
        changes.append(f"a lower max_length in [Model] than {settings.max_length}, which cuts longer samples")
    if "accumulate" in plan.workload.modes:
        changes.append("--batch-size 1 needs no sums of gradients (changes the result)")
    if plan.workload.trains and any(weight.clip for weight in plan.model.graph.weights.values()):
        changes.append("without clip_grad_by_norm, no gradient waits for the others (changes the result)")
    if plan.workload.trains:
        lora = (
            "a lower lora_rank, or fewer lora_targets" if settings.lora_rank else "lora_rank = 8 in [Model]"
        )
        changes.append(f"{lora} trains fewer weights (changes the result)")
    return changes


def _changes(plan: Plan) -> list[str]:
    from nntrainer_cli.memory.report import describe

    report, layout = describe(plan), plan.layout
    kinds, training = report.bytes_by_kind, layout.main.schedule.training
    per_batch = format_size(
        sum(kinds.get(kind, 0) for kind in ("input", "label", "activation", "derivative"))
    )
    changes = []
    if plan.memory_options.planner == "basic":
        changes.append("a planner that reuses memory: drop --planner basic or memory_optimization = false")
    if training and not (plan.memory_options.swap or plan.engine.target.device):
        movable = format_size(layout.persistent_bytes)
        changes.append(
            f"--swap DIR keeps weights, optimizer state ({movable} together) and activations on storage"
        )
    if plan.workload.tokens:
        return changes + _text_changes(plan)
    if report.batch_size > 1:
        changes.append(
            f"a smaller --batch-size: {per_batch} grows with it"
            + (" (changes the result)" if training else "")
        )
    if report.batch_size > 1 and training:
        changes.append(
            "micro_batch = N in [Model] runs the same batch in parts (differs with batch normalisation)"
        )
    if training:
        changes.append(
            "model_tensor_type = FP32-FP16 stores saved activations in half precision (changes the result)"
        )
        changes.append("trainable = false on early layers drops their optimizer state and saved activations")
    if kinds.get("optimizer"):
        changes.append(f"plain sgd needs no optimizer state ({format_size(kinds['optimizer'])} now)")
    changes.append(f"a smaller layer '{report.peak_layer}', where the peak is, or a smaller input")
    return changes
