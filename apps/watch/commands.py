"""The command `scratchnet watch`: its options and its printed result."""

import functools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ..common import options
from ..common.console import print_json, print_result, print_table
from ..common.options import PATH
from ..detect.commands import tile_option

if TYPE_CHECKING:
    from .pipeline import WatchResult

VIDEO_OPTIONS = "video", "detector", "weather", "tile", "mp4", "mp4_limit"
DETECTIONS_OPTIONS = "detections", "frame_size"


@click.command()
@click.argument("video", envvar="SCRATCHNET_VIDEO", required=False, metavar="VIDEO")
@click.option("--detector", type=PATH, metavar="MODEL", help="The object detector.")
@click.option("--weather", type=PATH, metavar="MODEL", help="The weather classifier.")
@click.option(
    "--detections",
    type=PATH,
    metavar="FILE",
    help="Boxes in MOTChallenge's columns, instead of VIDEO and --detector.",
)
@click.option("--frame-size", metavar="WxH", help="With --detections: the video's size in pixels.")
@click.option(
    "--line",
    "lines",
    multiple=True,
    metavar="X1,Y1,X2,Y2",
    help="Count what crosses this segment, in pixels. With none, the report helps to choose one.",
)
@options.out
@click.option(
    "--fps",
    type=float,
    metavar="N",
    help="The frame rate of a directory of frames or --detections. For a video or a stream, it "
    "replaces the timestamps.",
)
@options.every
@click.option(
    "--confidence",
    type=float,
    metavar="C",
    help="The minimum score for a box to start a track.  [default: 0.5, or 0.9 for DETR]",
)
@tile_option
@click.option(
    "--interval",
    type=float,
    metavar="SECONDS",
    help="The duration of each count.  [default: 900, or less for a short video]",
)
@click.option(
    "--seconds", type=float, default="inf", metavar="N", help="Stop after N seconds of video."
)
@click.option("--mp4/--no-mp4", default=True, help="Write the annotated video.  [default: mp4]")
@click.option(
    "--mp4-limit",
    type=float,
    default=10,
    show_default=True,
    metavar="GB",
    help="The annotated video's maximum size. A live watch deletes its oldest parts to fit.",
)
@options.device
@options.as_json
def watch(device: str, as_json: bool, **arguments: Any) -> None:
    """Count the traffic in a video or a live stream.

    VIDEO is a file, a directory of frames, or a stream's address. To keep a password off the
    command line, put the address in SCRATCHNET_VIDEO instead.
    """
    _check_source_options(arguments)
    from ..common.progress import Progress
    from . import runner
    from .pipeline import UnsavedError

    if arguments["detections"]:
        run = functools.partial(runner.watch_detections, **_omit_keys(arguments, VIDEO_OPTIONS))
    else:
        from .. import detect, weather

        backend = options.open_device(device)
        arguments["detector"] = detect.load_model(arguments["detector"], backend)
        if arguments["weather"]:
            arguments["weather"] = weather.load_model(arguments["weather"], backend)
        run = functools.partial(runner.watch, **_omit_keys(arguments, DETECTIONS_OPTIONS))
    try:
        with Progress() as watcher, _handle_stop_signals() as stop:
            result = run(stop=stop, watcher=watcher)
    except UnsavedError as error:
        _print_watch_result(error.result, as_json, has_lines=bool(arguments["lines"]))
        raise
    if stop.is_set() and not (result.live or result.finished):
        raise click.Abort
    _print_watch_result(result, as_json, has_lines=bool(arguments["lines"]))


def _print_watch_result(result: "WatchResult", as_json: bool, has_lines: bool) -> None:
    """Print `result` as JSON, or as a summary and a table of totals."""
    if as_json:
        print_json(asdict(result))
        return
    totals = result.totals
    crossing_count = "not counted" if totals is None else sum(total.count for total in totals)
    values = {
        "frames": result.frames,
        "skipped": result.skipped or None,
        "seconds": result.seconds,
        "seconds_not_watched": sum(gap.end - gap.start for gap in result.gaps) or None,
        "seconds_not_counted": sum(gap.end - gap.start for gap in result.uncounted) or None,
        "times_real_time": result.speed or None,
        "weather": result.weather,
        "crossings": crossing_count if has_lines else None,
        "report": result.report,
    }
    print_result(values, as_json=False)
    if totals:
        click.echo()
        rows = ((total.line, total.direction, total.label, f"{total.count:,}") for total in totals)
        print_table(rows, ["line", "direction", "class", "count"])


def _check_source_options(arguments: dict[str, Any]) -> None:
    """Raise a usage error unless `arguments` describe either a video or a file of detections."""
    context = click.get_current_context()
    parameters = {parameter.name: parameter for parameter in context.command.params}
    if arguments["detections"]:
        required, excluded = ["fps", "frame_size"], ["video", "detector", "weather", "tile"]
    else:
        required, excluded = ["video", "detector"], ["frame_size"]
    for name in excluded:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            hint = parameters[name].get_error_hint(context)
            preposition = "with" if arguments["detections"] else "without"
            raise click.UsageError(f"{hint} can't be used {preposition} --detections.")
    for name in required:
        if arguments[name] is None:
            raise click.MissingParameter(ctx=context, param=parameters[name])


def _omit_keys(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return a copy of `arguments` without the keys `names`."""
    return {name: value for name, value in arguments.items() if name not in names}


@contextmanager
def _handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets. A second signal raises KeyboardInterrupt."""
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    previous_handlers = {s: signal.signal(s, request_stop) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
