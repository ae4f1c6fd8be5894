"""`nntrainer check`."""

from pathlib import Path
from typing import Any

import click

from nntrainer_cli.cli.options import COUNT, FILE, Common, run_options
from nntrainer_cli.cli.output import print_diagnostic, print_json, print_result, table
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.compiler.passes import build_schedule
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import make_compile_options
from nntrainer_cli.training.diagnosis import diagnose_model


@click.command("check")
@click.argument(
    "models",
    nargs=-1,
    required=True,
    type=FILE,
    metavar="MODEL.ini...",
    help="Validate each of these model files.",
)
@click.option(
    "--sample",
    type=COUNT,
    metavar="N",
    help="Also show training sample N of a language model, as the model receives it.",
)
@run_options
def command(common: Common, models: tuple[Path, ...], sample: int | None) -> None:
    """Validate model files, and print their layers, inputs and labels. Reads no weights, and data only for --sample."""
    of_plans = {
        "--memory-budget": common.memory_budget is not None,
        "--swap": common.swap,
        "--storage-speed": common.storage_speed,
        "--planner": common.planner,
        "--check-memory": common.check_memory,
    }
    for option in (option for option, given in of_plans.items() if given):
        warn(f"{option} has no effect on check, which plans no memory; use inspect-memory or train --smoke")
    summaries = []
    for path in models:
        try:
            model = common.compile(path)
            summaries.append(_summary(common, model) | ({"sample": _sample(model, sample)} if sample else {}))
        except InputError as error:
            summaries.append({"path": str(path), "ok": False, "error": str(error)})
            print_diagnostic(f"error: {error}")
            continue
        if not common.as_json:
            _show(summaries[-1])
    valid = all(summary["ok"] for summary in summaries)
    if common.as_json:
        print_json({"ok": valid, "models": summaries})
    if not valid:
        click.get_current_context().exit(InputError.exit_status)


def _sample(model: CompiledModel, index: int) -> list[dict[str, Any]]:
    from nntrainer_cli.data.sections.text import TextSection

    if not isinstance(reader := model.data.training_section, TextSection):
        raise InputError(f"{model.file.path}: --sample needs a [train_set] of 'type = text'")
    return reader.shown(index)


def _summary(common: Common, model: CompiledModel) -> dict[str, Any]:
    graph, untrainable = model.graph, model.why_untrainable()
    if not untrainable:
        modes: list[Mode] = ["train", "train features"] if model.caches_features else ["train"]
        workload = plain_workload(model, *modes)
        # Deriving the gradients finds a layer that has none.
        compile_options = make_compile_options(model, workload, common.target(model))
        updating = [key for key in workload.planned() if key[0] != "train features"]
        diagnose_model(
            model, [build_schedule(compile_options, *key) for key in updating], workload.micro_batch_size
        )
    saved = [weight for weight in graph.weights.values() if weight.saved]
    layers = [
        {
            "name": node.name,
            "type": node.type,
            "inputs": [str(source) for source in node.inputs],
            "output_shapes": [str(dims) for dims in node.output_dims],
            "parameters": sum(w.size for w in node.weights.values() if w.saved and w.owner == node.name),
            "trainable": any(weight.trainable for weight in node.weights.values()),
        }
        for node in graph.nodes
    ]
    int8_summary = {}
    if model.graph.has_int8_layers:
        from nntrainer_cli.compiler.int8 import find_float_layers

        int8_summary["float_layers"] = find_float_layers(model)
    return {
        "path": str(model.file.path),
        "ok": True,
        "layers": layers,
        "parameters": sum(weight.size for weight in saved),
        "trainable_parameters": sum(weight.size for weight in saved if weight.trainable),
        "inputs": [{"name": name, "shape": str(dims)} for name, dims in model.signature.inputs.items()],
        "labels": [{"name": name, "shape": str(dims)} for name, dims in model.signature.labels.items()],
        "outputs": [
            {"name": node.name, "shape": str(dims)} for node in graph.outputs for dims in node.output_dims
        ],
        "cannot_train": untrainable,
        **int8_summary,
    }


def _show(summary: dict[str, Any]) -> None:
    print_result(f"{summary['path']}: ok")
    rows = [
        (
            layer["name"],
            layer["type"],
            ", ".join(dict.fromkeys(layer["output_shapes"])),
            f"{layer['parameters']:,}" if layer["parameters"] else "",
            "frozen" if layer["parameters"] and not layer["trainable"] else "",
        )
        for layer in summary["layers"]
    ]
    print_result(table([("layer", "type", "output", "parameters", ""), *rows], left=(0, 1, 2), indent="  "))
    print_result(f"  parameters: {summary['parameters']:,} ({summary['trainable_parameters']:,} trainable)")
    for key in ("inputs", "labels", "outputs"):
        listed = ", ".join(f"{item['name']} ({item['shape']})" for item in summary[key])
        print_result(f"  {key}, in order: {listed or 'none'}")
    if parts := summary.get("sample"):
        print_result(
            f"  the sample has {sum(len(part['tokens']) for part in parts)} tokens; those in [[ ]] are learnt:"
        )
        print_result("".join(f"[[{part['text']}]]" if part["supervised"] else part["text"] for part in parts))
    for name, reason in summary.get("float_layers", {}).items():
        print_result(f"  {name} computes in float32: {reason}")
    if summary["cannot_train"]:
        print_result(f"  for inference only: {summary['cannot_train']}")
