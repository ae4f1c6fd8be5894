"""The passes, in their order. They turn the layers' forward calls into the schedule that is planned."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import NamedTuple

from nntrainer_cli.compiler.forward import trace_forward
from nntrainer_cli.compiler.launches import choose_launches
from nntrainer_cli.compiler.matmul_fusion import fuse_into_matmuls, fuse_updates
from nntrainer_cli.compiler.options import CompileOptions, Mode
from nntrainer_cli.engines.engine import Engine
from nntrainer_cli.engines.target import PORTABLE
from nntrainer_cli.ops.fused import FusedMatMul
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.system.lazy import import_member

_DERIVING = ("train", "accumulate")
_CONVOLVE = "channels_last:Convolve"
_CHANNELS_LAST_OPS = {
    **dict.fromkeys(("Conv2d", "Conv2dInputGradient"), _CONVOLVE),
    **dict.fromkeys(("MaxPool2d", "AveragePool2d", "GlobalAveragePool"), "channels_last:Pool"),
}


class Pass(NamedTuple):
    rewrite: Callable[[Schedule, CompileOptions], None]
    applies: Callable[[CompileOptions, Mode], object] = lambda options, mode: True
    #: For a pass that emits fused ops: the class name of each op that it looks for, and the `module:name` in `ops` of
    #: the op that it emits instead. With names, a model imports only the ops that it has.
    replacements: Mapping[str, str] = {}

    def is_supported(self, schedule: Schedule, engine: Engine) -> bool:
        """The engine is asked only about ops that the schedule has, because it imports their lowerings."""
        op_types = {type(call.kernel) for call in schedule.calls}
        op_names = {base.__name__ for op_type in op_types for base in op_type.__mro__}
        emitted = [
            import_member("nntrainer_cli.ops", reference)
            for name, reference in self.replacements.items()
            if name in op_names
        ]
        return not self.replacements or (bool(emitted) and all(map(engine.supports, emitted)))


def _run_lazily(reference: str) -> Callable[..., None]:
    """The function `module:name`, imported when a plan first needs it, because every module is resident memory."""
    return lambda *arguments: import_member(__package__, reference)(*arguments)


def _has_encoded_adapters(options: CompileOptions, mode: Mode) -> bool:
    has_adapters = any(weight.is_adapter for weight in options.graph.weights.values())
    return has_adapters and bool(options.parameters.encodings) and options.engine.supports(FusedMatMul)


def _fuse_scores(schedule: Schedule, options: CompileOptions) -> None:
    """The kernel is found by its name, so that other models do not import it."""
    if any(call.kernel.name == "Score" for call in schedule.calls):
        _run_lazily("score_fusion:fuse_scores")(schedule, options)


def _fuse_expert_sums(schedule: Schedule, options: CompileOptions) -> None:
    if any(call.kernel.name == "ExpertMatMul" for call in schedule.calls):
        _run_lazily("expert_fusion:fuse_expert_sums")(schedule)


def _read_frames(schedule: Schedule, options: CompileOptions) -> None:
    if any(call.kernel.name == "LogMel" for call in schedule.calls):
        _run_lazily("framed_audio:read_frames")(schedule, options)


def _starts_from_features(options: CompileOptions, mode: Mode) -> bool:
    is_guard_pass = mode == "score" and options.inference_layers
    return bool(options.frozen_front) and (mode in (*_DERIVING, "eval") or is_guard_pass)


def _has_separable(options: CompileOptions, mode: Mode) -> bool:
    filters = (weight for weight in options.graph.weights.values() if weight.is_filter)
    return any(weight.shape[1:] == (1, 3, 3) for weight in filters)


def _apply_totals(schedule: Schedule, options: CompileOptions) -> None:
    accumulation = build_schedule(options, "accumulate", 1)
    _run_lazily("backward:apply_totals")(schedule, options, accumulation)


#: On the forward calls, before any gradient is derived from them.
BEFORE_GRADIENTS = (
    Pass(_run_lazily("int8:lower_to_int8"), lambda r, mode: r.int8),
    Pass(_run_lazily("int8_pruning:prune_channels"), lambda r, mode: r.sources),
    Pass(_run_lazily("packed_weights:read_packed"), lambda r, mode: r.parameters.encodings),
    Pass(
        _run_lazily("dynamic_int8:quantize_activations"),
        lambda r, mode: r.graph.has_dynamic_int8 and mode in ("eval", "score", "generate"),
    ),
    Pass(_run_lazily("adapter_fusion:fuse_adapters"), _has_encoded_adapters),
    # Not with float16 activations: the gradient is the small difference of two derivatives.
    Pass(_fuse_scores, lambda r, mode: mode in _DERIVING and not r.half_activations),
    Pass(
        lambda s, r: _run_lazily("channels_last:lay_out_images")(s, r.engine), replacements=_CHANNELS_LAST_OPS
    ),
    Pass(_run_lazily("panels:read_panels"), lambda r, mode: r.parameters.panelled),
    Pass(_run_lazily("frozen_front:keep_front"), lambda r, mode: mode.endswith("features")),
    Pass(_run_lazily("frozen_front:keep_rest"), _starts_from_features),
)
GRADIENTS = (
    Pass(_run_lazily("backward:add_backward"), lambda r, mode: mode in _DERIVING),
    Pass(_apply_totals, lambda r, mode: mode == "apply"),
)
#: On the whole step. What follows them, planning, changes no bit of any result.
AFTER_GRADIENTS = (
    # Once gradients are derived, the losses are values like any other.
    Pass(lambda s, r: s.losses.clear()),
    Pass(_fuse_expert_sums, lambda r, mode: mode in _DERIVING),
    Pass(_run_lazily("bf16:round_operands"), lambda r, mode: r.bf16),
    Pass(
        lambda s, r: _run_lazily("image_fusion:fuse_into_images")(s),
        replacements={"Convolve": _CONVOLVE, "Normalize": "fused:FusedNormalize"},
    ),
    Pass(_run_lazily("separable_fusion:fuse_separable"), _has_separable, {"Convolve": "fused:Separable"}),
    Pass(lambda s, r: fuse_updates(s, r.engine), replacements={"MatMul": "fused:UpdateFromMatMul"}),
    Pass(lambda s, r: fuse_into_matmuls(s), replacements={"MatMul": "fused:FusedMatMul"}),
    Pass(
        _run_lazily("packed_weights:expand_for_each_use"),
        lambda r, mode: r.parameters.encodings or r.parameters.masters,
    ),
    Pass(
        _run_lazily("half_activations:cast_saved_activations"),
        lambda r, mode: r.half_activations and mode in _DERIVING,
    ),
    Pass(_read_frames, lambda r, mode: r.engine.target.instruction_set == PORTABLE),
    Pass(_run_lazily("reductions:add_reductions"), lambda r, mode: r.ranks > 1 and mode in _DERIVING),
    Pass(lambda s, r: choose_launches(s, r.engine)),
)
PASSES = (*BEFORE_GRADIENTS, *GRADIENTS, *AFTER_GRADIENTS)


def run_passes(passes: Iterable[Pass], schedule: Schedule, options: CompileOptions, mode: Mode) -> None:
    """Each pass gets a schedule without dead calls."""
    for each in passes:
        if each.applies(options, mode) and each.is_supported(schedule, options.engine):
            schedule.drop_dead_calls()
            each.rewrite(schedule, options)


def lay_out_weights(options: CompileOptions, keys: Iterable[tuple[Mode, int]]) -> None:
    """For a plan that does not train, before its schedules are built: store the weights as suits their readers."""

    def trial(mode: Mode, rows: int) -> Schedule:
        schedule = trace_forward(options, mode, rows)
        run_passes(BEFORE_GRADIENTS, schedule, options, mode)
        schedule.drop_dead_calls()
        return schedule

    # A language model takes one token at a time, for which its matrices are fastest as they are.
    if options.engine.panel_columns and not (options.bf16 or options.graph.rows_are_tokens):
        _run_lazily("panels:choose_panels")(starmap(trial, keys), options)


def build_schedule(
    options: CompileOptions, mode: Mode, rows: int, choices: Sequence[bool] = (), tokens_per_row: int = 0
) -> Schedule:
    """For `rows` samples. With the `choices` of a larger batch's trace, it gets the same calls as that one."""
    schedule = trace_forward(options, mode, rows, choices, tokens_per_row)
    run_passes(PASSES, schedule, options, mode)
    schedule.training = mode in (*_DERIVING, "apply")
    schedule.trace.close()
    return schedule
