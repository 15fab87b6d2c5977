"""The sections of the report of `watch`: counts over time, trajectories, weather and gaps."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..common.drawing import get_class_color
from ..common.report import (
    Block,
    Section,
    Table,
    build_summary,
    create_axes,
    format_legend_label,
    render_plot,
)
from .counts import CountKey, CountSummary
from .state import WatchState
from .store import UNKNOWN_WEATHER, UNKNOWN_WEATHER_ADVICE, StreamConfig

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLE = "Traffic counts"
MAX_LISTED_GAPS = 50


def build_sections(
    fields: Mapping[str, object], summary: CountSummary, state: WatchState
) -> Iterator[Section]:
    """Yield a table of `fields`, and then each section that has something to show."""
    config = state.config
    yield build_summary(fields)
    if config.lines:
        counts = [*_tabulate_totals(summary, config), *_plot_counts(summary, config)]
        yield Section("Counts", counts)
    yield Section("Tracks", [*_plot_trails(state)])
    if config.weather_names:
        yield Section("Weather", [*_describe_weather(summary, config)])
    if summary.gaps:
        yield Section("Not watched", [*_tabulate_gaps(summary, config)])


def _tabulate_totals(summary: CountSummary, config: StreamConfig) -> Iterator[Block]:
    """Yield a table of crossings by line, direction and class, if any interval was counted."""
    if summary.get_undersampled_ranges():
        yield (
            "The intervals marked “not counted” had too few frames for the speed of their traffic, "
            "and are left out. To count them, process more frames per second."
        )
    if (totals := summary.sum_counts()) is None:
        return
    labels, rows = sorted({key.label for key in summary.keys}), []
    for line_number, line in enumerate(config.lines, 1):
        for direction in line.directions:
            counts = [totals[CountKey(line_number, label, direction)] for label in labels]
            cells = (f"{count:,}" for count in (sum(counts), *counts))
            rows.append((f"{line_number}: {line}", direction, *cells))
    yield Table(rows, ["Line", "Direction", "All", *(config.class_names[i] for i in labels)])


def _create_time_axes(
    title: str, ylabel: str, summary: CountSummary, config: StreamConfig
) -> tuple["Axes", int]:
    """Return axes over the whole run, with uncounted time shaded, and the seconds per x unit."""
    end = summary.intervals[-1].end
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit_name, unit = next((item for item in units.items() if end >= 3 * item[1]), ("seconds", 1))
    axes = create_axes(title, f"{unit_name} from {config.format_clock(0) or 'the start'}", ylabel)
    for label, color, ranges in [
        ("not counted", "#f3d9a4", summary.get_undersampled_ranges()),
        ("not watched", "0.8", summary.gaps),
    ]:
        if bars := [(each.start / unit, (each.end - each.start) / unit) for each in ranges]:
            transform = axes.get_xaxis_transform()
            axes.broken_barh(bars, (0, 1), transform=transform, color=color, label=label)
    axes.set_xlim(0, end / unit or 1)
    return axes, unit


def _plot_counts(summary: CountSummary, config: StreamConfig) -> Iterator[Block]:
    """Yield a plot for each line, of its crossings per interval in each direction."""
    intervals = summary.intervals
    for number, line in enumerate(config.lines, 1):
        axes, unit = _create_time_axes(f"Line {number}", "crossings per interval", summary, config)
        edges = np.array([0, *(interval.end for interval in intervals)]) / unit
        for direction, style in zip(line.directions, ("-", "--"), strict=True):
            y = [i.get_count(number, direction) if i.is_counted else np.nan for i in intervals]
            axes.stairs(y, edges, baseline=None, label=direction, lw=2, ls=style)
        top = max(axes.get_ylim()[1], 1.05)
        axes.set_ylim(-top / 40, top)
        axes.locator_params(axis="y", integer=True)
        yield render_plot(axes, legend_outside=True)


def _describe_weather(summary: CountSummary, config: StreamConfig) -> Iterator[Block]:
    """Yield a table of crossing rates by weather and line, and a timeline of the weather."""
    labels = sorted({span.weather for span in summary.spans if span.weather is not None})
    if UNKNOWN_WEATHER in labels:
        yield UNKNOWN_WEATHER_ADVICE
    rows, intervals = [], [interval for interval in summary.intervals if interval.is_counted]
    for label in labels:
        counts = sum((i.counts.get(label, Counter()) for i in intervals), Counter[CountKey]())
        if not (seconds := sum(i.watched_seconds.get(label, 0) for i in intervals)):
            continue
        for line_number in range(1, len(config.lines) + 1):
            count = sum(n for key, n in counts.items() if key.line == line_number)
            cells = f"{seconds / 60:,.1f}", f"{count:,}", f"{3600 * count / seconds:,.0f}"
            rows.append((config.get_weather_name(label), line_number, *cells))
    if rows:
        yield Table(rows, ["Weather", "Line", "Minutes counted", "Crossings", "Per hour counted"])

    axes, unit = _create_time_axes("Weather", "", summary, config)
    for y, label in enumerate(labels):
        spans = (span[:2] for span in summary.spans if span.weather == label)
        axes.broken_barh([(a / unit, (b - a) / unit) for a, b in spans], (y - 0.3, 0.6))
    axes.figure.set_figheight(1.2 + 0.4 * len(labels))  # type: ignore[union-attr]
    axes.set_ylim(-0.6, max(len(labels), 1) - 0.4)
    names = [
        "unknown" if i == UNKNOWN_WEATHER else format_legend_label(i, config.weather_names[i])
        for i in labels
    ]
    axes.set_yticks(range(len(labels)), names)
    yield render_plot(axes, legend_outside=True)


def _tabulate_gaps(summary: CountSummary, config: StreamConfig) -> Iterator[Block]:
    """Yield a table of the longest periods without frames."""
    yield "Traffic at these times was not counted. The longest come first; gaps.csv has all."
    rows = [
        (config.format_time(gap.start), config.format_time(gap.end), f"{gap.end - gap.start:,.1f}")
        for gap in sorted(summary.gaps, key=lambda gap: gap.start - gap.end)[:MAX_LISTED_GAPS]
    ]
    yield Table(rows, ["From", "To", "Seconds"])


def _plot_trails(state: WatchState) -> Iterator[Block]:
    """Yield a plot of the latest tracks and the lines over the first frame, with pixel axes."""
    from matplotlib.collections import LineCollection

    config, trajectories = state.config, state.counter.trajectories.values()
    trails = state.store.read_trails() + [(t.label, t.path) for t in trajectories if t.is_confirmed]
    if not config.lines:
        yield (
            "To count, read two points off these axes, on either side of the traffic, and run "
            "again with --line X1,Y1,X2,Y2 and another --out."
        )
    width, height = config.frame_size
    figsize = 10.4, float(np.clip(8.4 * height / width + 0.9, 2, 7))  # with room for the labels
    title = f"The latest {len(trails):,} tracks, each with a dot at its end"
    axes = create_axes(title, "x, pixels", "y, pixels", figsize=figsize)
    first_image = Image.open(io.BytesIO(state.store.read_value("backdrop")))
    axes.imshow(first_image, extent=(0, width, height, 0))
    for label in sorted({label for label, _ in trails}):
        paths = [np.array(points) for trail_label, points in trails if trail_label == label]
        color = "#{:02x}{:02x}{:02x}".format(*get_class_color(label))
        name = format_legend_label(label, config.class_names[label])
        axes.add_collection(LineCollection(paths, color=color, lw=1, label=name))
        axes.plot(*np.array([points[-1] for points in paths]).T, "o", ms=3.5, color=color)
    for number, line in enumerate(config.lines, 1):
        axes.plot(line[::2], line[1::2], color="gold", lw=2)
        x, y = np.clip(np.add(line[:2], line[2:]) / 2, 0, config.frame_size)
        axes.text(x, y, str(number), bbox={"color": "gold", "pad": 2}, ha="center", va="center")
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.locator_params(nbins=16, steps=[1, 2, 5, 10])
    axes.set_axisbelow("line")  # draws the grid over the frame
    axes.grid(alpha=0.5, color="white", lw=0.4)
    yield render_plot(axes, legend_outside=True)
