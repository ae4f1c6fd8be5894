"""The summary of an exported C project: what was written, and the memory that it needs."""

import os

from nntrainer_cli.config.values import format_size
from nntrainer_cli.interchange.c.tables import Tables
from nntrainer_cli.interchange.c.targets import Platform
from nntrainer_cli.interchange.export import ExportRequest, ExportResult

#: The library's variables outside the arena, and more for each thread of the pool.
_STATIC_BYTES, _THREAD_BYTES, _POOL_BYTES = 192, 128, 10 << 10


def count_ram_bytes(arena_bytes: int, platform: Platform) -> int:
    """Return the size of the arena with the stacks and the library's variables."""
    thread_count = platform.target.threads
    static_bytes = _STATIC_BYTES + (_POOL_BYTES + thread_count * _THREAD_BYTES) * (thread_count > 1)
    return arena_bytes + thread_count * platform.stack_bytes + static_bytes


def summarize_project(
    request: ExportRequest, tables: Tables, platform: Platform, is_guarded: bool, size_bytes: int
) -> ExportResult:
    """Return the fields of `--json` and the printed lines. `size_bytes` is the size of all files."""
    arena, weights, trains = tables.arena, request.weights, tables.arena.plan.workload.trains
    thread_count, instruction_set = platform.target.threads, platform.target.instruction_set
    ram_bytes = count_ram_bytes(arena.size_bytes, platform)
    weight_file = f"{tables.prefix}.weights" if arena.persistent.from_file else None
    recomputed_calls = arena.plan.layout.savings().recomputed_calls
    details: dict[str, object] = {
        "target": platform.name,
        "instruction_set": instruction_set,
        "threads": thread_count,
        "prefix": tables.prefix,
        "trains": trains,
        "guarded": is_guarded,
        "ram_bytes": ram_bytes,
        "arena_bytes": arena.size_bytes,
        "stack_bytes": platform.stack_bytes,
        "state_bytes": arena.persistent.state_bytes * trains,
        "weight_bytes": tables.weight_bytes,
        "weight_file": weight_file,
        "recomputed_calls": recomputed_calls,
        "weights": weights and str(weights),
    }

    work = f"trains with {'guarded' if is_guarded else 'plain'} updates" if trains else "only predicts"
    threads = f"{thread_count} thread{'s' * (thread_count > 1)}"
    vectors = f"{instruction_set}, " * (instruction_set != platform.name)
    header = f"include/{tables.prefix}.h"
    lines = [
        f"wrote {request.output} for {platform.name} ({vectors}{threads}); it {work}. The header is {header}"
    ]
    recomputing = f", recomputing {recomputed_calls} calls" * bool(recomputed_calls)
    origin = f"from {os.path.normpath(weights)}" if weights else "as the model starts, not trained here"
    state = f"with a state block of {arena.persistent.state_bytes}" if trains else ""
    for name, part_bytes, remark in (
        ("RAM", ram_bytes, "in all"),
        ("  arena", arena.size_bytes, state + recomputing),
        ("  stack", platform.stack_bytes, "for each thread" * (thread_count > 1)),
        ("weights", tables.weight_bytes, f"in {weight_file or 'the program'}, {origin}"),
    ):
        lines.append(f"{name:8}{part_bytes:12} bytes {format_size(part_bytes):>10}  {remark}".rstrip())
    if arena.plan.compile_options.int8:
        from nntrainer_cli.compiler.int8 import find_float_layers

        float_layers = find_float_layers(arena.plan.model)
        details |= {"float_layers": float_layers, "predicts_int8": arena.boundary.has_only_codes}
        exceptions = f", except {', '.join(float_layers)}" * bool(float_layers)
        function = f"; {tables.prefix}_predict_int8 takes and gives codes" * arena.boundary.has_only_codes
        lines.append(f"It computes in int8{exceptions}{function}")
    elif any(node.layer.quantization for node in arena.plan.model.graph.nodes):
        lines.append("It computes in float32; for int8, add --set model.compute_type=INT8")
    return ExportResult(size_bytes, details=details, summary=lines)
