"""The program that draws the curves of runs. `curves.py` starts it; it imports nothing of the package."""

import io
import json
import os
import sys
from typing import Any, NamedTuple

_SERIES = {"train": ("training", "#2a6fbb", "-"), "valid": ("validation", "#d9730d", "--")}
_MAX_MARKED_EPOCHS = 40
_MAX_METRICS = 9

type Record = dict[str, Any]


class Run(NamedTuple):
    name: str
    stopped_early: bool
    records: list[Record]


def _get_metrics(metrics: dict[str, Any], head: str) -> Any:
    return metrics.get("heads", {}).get(head, {}) if head else metrics


def _list_panels(record: Record) -> list[tuple[str, str]]:
    """Return the head and the name of each metric to plot, given a run's last record."""
    train = record.get("train", {})  # which epoch 0 lacks
    heads = train.get("heads") or {"": train}
    panels = [
        ("", "loss"),
        *((head, "accuracy" if "accuracy" in own else "loss") for head, own in heads.items()),
    ]
    valid = record.get("valid", {})
    for head, own in {"": valid, **valid.get("heads", {})}.items():  # the monitored metric
        panels[1:1] = [(head, name) for name in own if name not in ("loss", "samples", "accuracy", "heads")]
    return panels


def _get_points(records: list[Record], split_name: str, head: str, name: str) -> dict[int, float]:
    values = (
        (record["epoch"], _get_metrics(record.get(split_name, {}), head).get(name)) for record in records
    )
    return {epoch: value for epoch, value in values if isinstance(value, int | float)}


def _draw_single_run(axes: Any, run: Run, head: str, name: str) -> None:
    marker = "o" if len(run.records) <= _MAX_MARKED_EPOCHS else None
    for split_name, (label, colour, line) in _SERIES.items():
        if points := _get_points(run.records, split_name, head, name):
            axes.plot(
                list(points),
                list(points.values()),
                line,
                color=colour,
                marker=marker,
                markersize=3.5,
                label=label,
            )
    if best_epoch := run.records[-1].get("best_epoch"):
        axes.axvline(best_epoch, color="#2e8540", linewidth=1, label=f"best: epoch {best_epoch}", zorder=1)
    if run.stopped_early:
        last = run.records[-1]["epoch"]
        axes.axvline(last, color="#555", linestyle=":", label=f"stopped early: epoch {last}", zorder=1)


def _draw_runs(axes: Any, runs: list[Run], head: str, name: str) -> None:
    from matplotlib import colormaps

    colours = colormaps["tab20"](range(20))
    for index, run in enumerate(runs):
        colour = colours[2 * index % 20 + index // 10]  # The dark shades come first.
        train, valid = (_get_points(run.records, split_name, head, name) for split_name in _SERIES)
        axes.plot(list(train), list(train.values()), ".:", color=colour, markersize=2, linewidth=1)
        # Matplotlib omits a label that starts with an underscore.
        axes.plot(
            list(valid), list(valid.values()), ".-", color=colour, markersize=3, label=f" {run.name:.60}"
        )
        if (best_epoch := run.records[-1].get("best_epoch")) in list(valid):
            axes.plot(best_epoch, valid[best_epoch], "o", color=colour)
    for style, label in (("-", "validation"), (":", "training"), ("o", "best epoch")):
        axes.plot([], [], style, color="#555", label=label)


def draw(title: str, image_format: str, runs: list[Run]) -> bytes:
    from matplotlib import rcParams
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    rcParams["text.parse_math"] = False
    panels = list(dict.fromkeys(panel for run in runs for panel in _list_panels(run.records[-1])))[
        :_MAX_METRICS
    ]
    figure = Figure(
        figsize=(1.5 + 4 * len(panels), 3.8 + len(runs) // 4 * 0.2), dpi=150, layout="constrained"
    )
    figure.suptitle(title)
    for axes, (head, name) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if len(runs) == 1:
            _draw_single_run(axes, runs[0], head, name)
        else:
            _draw_runs(axes, runs, head, name)
        axes.set(xlabel="epoch", ylabel=name, title=head)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
        fontsize="small",
    )
    image = io.BytesIO()
    figure.savefig(image, format=image_format)
    return image.getvalue()


def main() -> None:
    # A child's peak memory is booked to the parent that waits for it. That of an orphan is not.
    try:
        if os.fork():
            os._exit(0)
    except OSError:
        os._exit(1)
    lines = map(json.loads, sys.stdin)
    title, image_format, headers = next(lines)
    runs = [Run(name, stopped_early, []) for name, stopped_early in headers]
    for index, record in lines:
        runs[index].records.append(record)
    image = draw(title, image_format, runs)
    sys.stdout.buffer.write(len(image).to_bytes(8, "little") + image)


if __name__ == "__main__":
    main()
