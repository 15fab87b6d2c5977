import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet.detection.metrics import compute_detection_metrics
from scratchnet_apps.common.report import Plot, build_summary, write_report
from scratchnet_apps.detect import report

pytestmark = pytest.mark.filterwarnings("error")

NO_BOXES = Boxes.of([], [])


def create_squares(*lefts, labels=0):
    return Boxes.of([(left, 50, left + 10, 60) for left in lefts], labels)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "render_plot", lambda *_, **__: "")


@pytest.fixture
def render(tmp_path):
    """Return the HTML report on black frames, each given as its targets and detections."""

    def render_frames(*pairs, class_names=("car", "bus"), size=(100, 100), deleted=()):
        frames = [(tmp_path / f"<{index}>.png", *pair) for index, pair in enumerate(pairs)]
        for index, (path, _, _) in enumerate(frames):
            if index not in deleted:
                Image.new("RGB", size).save(path)
        metrics = None
        if pairs:
            metrics = compute_detection_metrics(*zip(*pairs, strict=True), len(class_names))
        summary = build_summary({"<field>": "<value>"})
        sections = report.build_metrics_sections(metrics, frames, class_names)
        write_report(path := tmp_path / "report.html", "<title>", [summary, *sections])
        return path.read_text("utf-8")

    return render_frames


def parse_rows(page):
    cells = (re.findall(r"<t[dh][ >].*?</t[dh]>", row) for row in page.split("<tr>"))
    return [[re.sub("<.*?>", "", cell) for cell in row] for row in cells]


def decode_jpegs(page):
    files = (base64.b64decode(data) for data in re.findall(r'jpeg;base64,([^"]*)', page))
    return [np.asarray(Image.open(io.BytesIO(file)), int) for file in files]


def has_outcome_color(pixels, outcome):
    return (np.abs(pixels - report.OUTCOME_COLORS[outcome]).max(2) < 50).any()


def test_each_metric_is_in_its_own_row_and_column(render, no_plots):
    # Three of four cars are detected, before two false positives.
    rows = parse_rows(render((create_squares(0, 20, 40, 60), create_squares(0, 20, 40, 75, 90))))
    prefixes = [row[:2] for row in rows]
    assert ["mAP50", "75.25%"] in prefixes  # 76 of 101 recalls
    assert ["Mean precision", "60.00%"] in prefixes
    assert ["Recall", "75.00%"] in prefixes
    assert ["car", "4", "75.25%", "75.25%", "60.00%", "75.00%"] in rows
    assert ["bus", "0", "–", "–", "–", "–"] in rows
    assert ["Small", "up to 32²", "75.25%", "75.25%"] in rows
    assert ["Large", "from 96²", "–", "–"] in rows
    assert ["car · 0", "3", "", "1"] in rows
    assert ["(background) · 2", "2", "", ""] in rows


def test_the_worst_frames_come_first_and_those_without_errors_are_omitted(render, no_plots):
    box = create_squares(0)
    page = render((box, NO_BOXES), (box, box), (NO_BOXES, create_squares(0, 20)))
    assert re.findall(r">&lt;(\d)&gt;\.png<", page) == ["2", "0"]


def test_each_box_is_drawn_in_the_color_of_its_outcome(render, no_plots):
    page = render((create_squares(5, 30, 55), create_squares(5, 55, 80, labels=[0, 1, 0])))
    [pixels] = decode_jpegs(page)
    scale = len(pixels) / 100
    assert scale > 4
    outcomes = ["detected", "missed", "wrong class", "false positive"]
    for expected, left in zip(outcomes, (5, 30, 55, 80), strict=True):
        x, y = round(left * scale), round(55 * scale)
        edge = pixels[y - 3 : y + 3, x - 4 : x + 4]
        assert [outcome for outcome in outcomes if has_outcome_color(edge, outcome)] == [expected]


def test_a_panorama_is_downscaled_and_its_errors_get_close_ups(render, no_plots):
    page = render((create_squares(6000, 6030), create_squares(200)), size=(8000, 1000))
    overview, *close_ups = decode_jpegs(page)
    assert overview.shape[1] < 1200
    actual = [[has_outcome_color(x, o) for o in ("missed", "false positive")] for x in close_ups]
    assert actual == [[True, False], [False, True]]


def test_class_names_and_paths_are_never_markup(render):
    names = ["<script>", "$\\bad{$", "行人", "_hidden"]
    page = render((create_squares(0, 20, 40, 60, labels=range(4)), NO_BOXES), class_names=names)
    assert not re.search(r"<(script|field|value|\d)>|<h1><title>", page)
    assert "&lt;script&gt;" in page
    assert "行人" in page
    assert not re.search(r'(src|href)="(?!data:)', page)


@pytest.mark.parametrize("class_count", [1, 80, 120])
def test_every_class_has_a_row_and_the_file_stays_small(render, class_count):
    names = [f"class{label}" for label in range(class_count)]
    targets = create_squares(*range(0, 20 * class_count, 20), labels=range(class_count))
    page = render((targets, targets[::2]), class_names=names)
    assert set(names) <= {row[0] for row in parse_rows(page) if row}
    assert len(page) < 500_000


def test_validation_is_plotted_only_if_some_epoch_had_it():
    def get_plot_titles(history):
        sections = report.build_history_sections(history)
        return [b.title for section in sections for b in section.blocks if isinstance(b, Plot)]

    history = [{"epoch": 1, "loss": 3.0}, {"epoch": 2, "loss": 2.0}]
    assert get_plot_titles([]) == []
    assert get_plot_titles(history) == ["Training loss"]
    history[1] |= {"validation_map50": 0.5, "validation_map": 0.2}
    assert get_plot_titles(history) == ["Training loss", "Validation"]


def test_without_validation_the_report_says_so(render):
    assert "no validation images" in render()


def test_frames_without_objects_still_get_a_report(render):
    assert "no objects to detect" in render((NO_BOXES, create_squares(0)))


def test_a_deleted_image_is_named_and_the_rest_are_shown(render, no_plots):
    page = render(*[(create_squares(0), NO_BOXES)] * 2, deleted=[0])
    assert "&lt;0&gt;.png: no such file" in page
    assert len(decode_jpegs(page)) == 1


@pytest.mark.parametrize("box_count", [1, 200])
def test_the_anchor_section_has_two_plots(box_count, rng):
    anchors = np.array([(10, 20), (33, 19), (31, 46), (93, 42), (260, 121)])
    sizes = rng.choice(anchors, box_count) * rng.normal(1, 0.04, (box_count, 2))
    plots = report.build_anchor_section(sizes, anchors).blocks
    prefixes = [plot.data_url[:14] for plot in plots if isinstance(plot, Plot)]
    assert prefixes == ["data:image/png"] * 2
