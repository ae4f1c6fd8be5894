"""The sizes and constants of library/guard.c."""

from nntrainer_cli.interchange.c import text
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.training import guard
from nntrainer_cli.training.guard import GuardConfig


def count_state_bytes(config: GuardConfig) -> int:
    """Of `State`."""
    classes = config.class_count
    return aligned(4 * (1 + classes * (classes - 1) if classes else 3 + config.watched_count))


def count_batch_bytes(config: GuardConfig, batch_size: int) -> int:
    """Of `Batch`."""
    classes = config.class_count
    return aligned(4 * (2 + batch_size * (1 + classes))) if classes else count_state_bytes(config)


def get_template_values(config: GuardConfig, batch_size: int) -> dict[str, object]:
    peak_error = guard.PEAK_CLASS_ERROR if config.class_count else guard.PEAK_VALUE_ERROR
    return {
        "guard_peak_rate": text.single(config.peak_rate),
        "guard_peak_error": text.single(peak_error),
        "guard_averaging_samples": guard.AVERAGING_SAMPLES,
        "guard_half_rate_batch_size": guard.HALF_RATE_BATCH_SIZE,
        "guard_class_count": config.class_count,
        "guard_max_lead": guard.MAX_LEAD,
        "guard_max_flow": guard.MAX_FLOW,
        "guard_watched_count": config.watched_count,
        "guard_watched_stride": config.watched_stride,
        "guard_state_bytes": count_state_bytes(config),
        "guard_batch_bytes": count_batch_bytes(config, batch_size),
    }
