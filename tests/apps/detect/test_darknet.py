import copy
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from benches.detectors import write_darknet
from scratchnet import Tensor, models, nn, no_grad
from scratchnet.data.images import read_image
from scratchnet.detection.darknet import (
    compute_weights_size,
    import_darknet,
    iterate_weights,
    read_cfg,
)
from scratchnet.detection.predictor import Finder, get_tiling, load_model
from scratchnet.errors import InputError
from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet.nn import init
from scratchnet.nn.summary import summarize
from scratchnet_apps.detect.config import VARIANTS
from tests.data.samples import get_shared_data
from tests.support.properties import corrupt_bytes, deterministic

CFG = """[net]
width=64
height=32
channels=3

[convolutional]
batch_normalize=1
filters=4
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=1

[convolutional]
filters=4
size=1
activation=leaky

[shortcut]
from=-2
activation=linear

[convolutional]
filters=14
size=1
activation=linear

[yolo]
mask=1,2
anchors=3,4, 5,6, 7,8
classes=2
num=3
scale_x_y=1.2
"""
WEIGHT_COUNT = 4 * 4 + 27 * 4 + 4 + 16 + 14 + 4 * 14
OLD_HEADER, NEW_HEADER = struct.pack("<4i", 0, 1, 0, 7), struct.pack("<3iq", 0, 2, 5, 7)


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2", reason="needs OpenCV to compare with")


@pytest.fixture
def files(tmp_path, rng):
    values = rng.uniform(-1, 1, WEIGHT_COUNT).astype("<f4")
    values[12:16] = 0.5  # the variances
    (tmp_path / "a.cfg").write_text(CFG)
    (tmp_path / "a.weights").write_bytes(NEW_HEADER + values.tobytes())
    return tmp_path / "a.cfg", tmp_path / "a.weights"


def assert_decodes_as_opencv(cv2, cfg, weights, network, pixels):
    """Compare every prediction's corners and objectness with OpenCV's, before any threshold."""
    peer, (height, width, _) = cv2.dnn.readNetFromDarknet(str(cfg), str(weights)), pixels.shape
    peer.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    rows = np.vstack(peer.forward(peer.getUnconnectedOutLayersNames()))
    network = copy.deepcopy(network)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
        norm.eps = 1e-6  # OpenCV's, where Darknet's is 1e-5
    with no_grad():
        raw = network(Tensor(pixels[None] / np.float32(255)))
    actual = network.backend.decode_boxes(raw.data, network.priors(width, height))[0]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    np.testing.assert_allclose(actual[:, :4], corners * ((width, height) * 2), rtol=1e-4, atol=0.01)
    np.testing.assert_allclose(raw[0, :, 4].sigmoid().numpy(), rows[:, 4], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "variant", "size", "gflop"),
    [
        ("yolov3", "yolov3", 248_007_048, 65.9),
        ("yolov3-tiny", "tiny", 35_434_956, 5.6),
        ("yolov3-spp", "spp", 252_209_544, 66.2),
        ("yolov3_5l", "five-scales", None, None),
    ],
)
def test_the_builder_makes_darknets_own_networks(name, variant, size, gflop):
    imported, _ = read_cfg(get_shared_data("darknet") / f"{name}.cfg")
    design = VARIANTS[variant].design
    with init.skip_init():
        built = models.build_yolo(design, 80, [(9, 9)] * 3 * design.scales)
    assert [t.shape for t in iterate_weights(built)] == [t.shape for t in iterate_weights(imported)]
    assert built.sources == imported.sources
    if size:
        assert compute_weights_size(imported) == size
        flops = sum(layer.flops for layer in summarize(built, (32, 32, 3))) * 13**2
        assert round(flops / 1e9, 1) == gflop


@pytest.mark.parametrize("image_name", ["dog.jpg", "person.jpg"])
def test_a_published_model_detects_opencvs_boxes(image_name, cv2, tmp_path):
    directory = get_shared_data("darknet")
    cfg, weights = (directory / f"yolo-fastest-1.1-xl.{suffix}" for suffix in ("cfg", "weights"))
    import_darknet(cfg, weights, tmp_path, names=directory / "coco.names")
    image, model = read_image(directory / image_name).resize((320, 320)), load_model(tmp_path)
    assert_decodes_as_opencv(cv2, cfg, weights, model.network, np.asarray(image))

    peer = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    peer.setInput(cv2.dnn.blobFromImage(np.asarray(image), 1 / 255))
    rows = np.vstack(peer.forward(peer.getUnconnectedOutLayersNames())).astype(float)
    indices, labels = np.nonzero(rows[:, 5:])  # every class of a box, as in Darknet
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])[indices] * 320
    confidences = rows[indices, 5 + labels]
    kept = cv2.dnn.NMSBoxesBatched(boxes, confidences, labels, 0.25, 0.45)
    detections = Finder(model)(image)
    assert len(kept) >= 3
    assert detections.labels.tolist() == labels[kept].tolist()
    np.testing.assert_allclose(detections.confidences, confidences[kept], atol=0.01)
    corners = np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]]).clip(0, 320)
    np.testing.assert_allclose(detections.xyxy, corners, atol=1)


@pytest.mark.parametrize("variant", ["tiny", "spp", "five-scales"])
def test_each_kind_of_layer_computes_what_opencvs_does(variant, cv2, tmp_path, rng):
    design = models.Design(**vars(VARIANTS[variant].design) | {"width": 1 / 16})
    with nn.seeded(0):
        network = models.build_yolo(design, 2, [(4 + i, 30 - i) for i in range(3 * design.scales)])
    pixels = rng.integers(256, size=(160, 160, 3), dtype=np.uint8)
    with no_grad():
        for _ in range(30):  # so that the norms' statistics are this image's
            network(Tensor(pixels[None] / np.float32(255)))
    write_darknet(network, 160, cfg := tmp_path / "a.cfg", weights := tmp_path / "a.weights")
    import_darknet(cfg, weights, tmp_path)
    for each in network.eval(), load_model(tmp_path).network:
        assert_decodes_as_opencv(cv2, cfg, weights, each, pixels)


def test_a_cfg_with_no_batch_norm_a_mask_and_scale_x_y_matches_opencv(files, cv2, tmp_path, rng):
    import_darknet(*files, tmp_path)
    pixels = rng.integers(256, size=(32, 64, 3), dtype=np.uint8)
    assert_decodes_as_opencv(cv2, *files, load_model(tmp_path).network, pixels)


def test_windows_text_files_and_an_old_weights_header_give_the_same_model(files, tmp_path):
    cfg, weights = files
    (names := tmp_path / "a.names").write_text("car\n行人\n")
    clean = import_darknet(cfg, weights, tmp_path / "clean", names=names)
    text = CFG.replace("=", " =\t").replace("[yolo]", "; the head\n[YOLO] # last").rstrip()
    cfg.write_text(text, encoding="utf-8-sig", newline="\r\n")
    names.write_text("car \n\n行人", encoding="utf-8-sig", newline="\r\n")
    weights.write_bytes(OLD_HEADER + weights.read_bytes()[len(NEW_HEADER) :])
    messy = import_darknet(cfg, weights, tmp_path / "messy", names=names)
    assert Path(messy.model).read_bytes() == Path(clean.model).read_bytes()


@pytest.mark.parametrize(
    ("setting", "option", "resize"),
    [
        ("", [], "stretch"),
        ("letter_box=1", [], "letterbox"),
        ("", ["--resize=letterbox"], "letterbox"),
    ],
)
def test_the_model_stores_its_resize_mode(setting, option, resize, files, run_command, tmp_path):
    files[0].write_text(CFG.replace("channels=3", setting))
    reply = run_command("detect", "import-darknet", *files, "--out", tmp_path, "--json", *option)
    assert json.loads(reply.out)["input"] == "64×32"
    assert json.loads(run_command("info", tmp_path, "--json").out)["layers"][0]["shape"] == [
        16,
        32,
        4,
    ]
    assert get_tiling(load_model(tmp_path)).resize == resize


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[reorg]", "a.cfg:14: [reorg] can't be imported"),
        ("pad=1\nactivation=leaky", "pad=1\nactivation=selu", "`activation=selu`"),
        ("pad=1", "pad=1\nsway=1", "`sway=1`"),
        ("[shortcut]", "[route]\nlayers=-1\ngroups=3", "4 channels don't split into 3 groups"),
        ("[shortcut]", "[route]\nlayers=-1\ngroups=2\ngroup_id=2", "from 0 to 1"),
        ("[maxpool]\nsize=2\nstride=1", "[maxpool]\nstride=2\n[upsample]", "at its coarsest"),
        ("from=-2", "from=-9", "layer -9 is not an earlier feature map"),
        ("from=-2", "from=-2\nweights_type=per_feature", "`weights_type=per_feature`"),
        ("classes=2", "classes=3", "`filters=16`"),
        ("mask=1,2", "mask=1,3", "`anchors`"),
        ("num=3", "new_coords=1", "should have `activation=logistic`"),
        ("size=1\nactivation=linear", "size=1\nactivation=logistic", "`activation=linear`"),
        ("width=64", "width=63", "multiples of 2"),
        ("width=64", "width=640000", "`width`"),
        ("filters=4\nsize=3", "filters=four\nsize=3", "`filters=four`"),
        (
            "filters=4\nsize=3",
            "filters=4\nsize=5",
            "a.weights: it has 876 bytes, and the cfg needs 1,644",
        ),
    ],
)
def test_an_unsupported_section_or_option_is_named_in_the_error(
    old, new, message, files, run_command, tmp_path
):
    files[0].write_text(CFG.replace(old, new))
    [error] = run_command("detect", "import-darknet", *files, "--out", tmp_path / "out").errors
    assert message in error
    assert not (tmp_path / "out").exists()


def test_a_model_is_never_overwritten(files, tmp_path):
    import_darknet(*files, tmp_path)
    with pytest.raises(InputError, match="overwritten"):
        import_darknet(*files, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "settings.json")
    with pytest.raises(InputError, match="holds a run"):
        import_darknet(*files, tmp_path)


@pytest.mark.parametrize(("value", "message"), [(-1, "negative variances"), (np.nan, "not finite")])
def test_invalid_weights_are_rejected(value, message, files, tmp_path):
    files[1].write_bytes(NEW_HEADER + np.full(WEIGHT_COUNT, value, "<f4").tobytes())
    with pytest.raises(InputError, match=message):
        import_darknet(*files, tmp_path)


@settings(deterministic, max_examples=150)
@given(
    st.integers(0, len(CFG.split()) - 1),
    st.sampled_from(["", "0", "-1", "2", "1e9", "nan", "1,1", "x"]),
)
def test_a_cfg_with_any_value_changed_is_rejected_or_runs(tmp_path_factory, index, value):
    lines = CFG.replace(", ", ",").split()
    lines[index % len(lines)] = f"{lines[index % len(lines)].partition('=')[0]}={value}"
    (path := tmp_path_factory.getbasetemp() / "changed.cfg").write_text("\n".join(lines))
    try:
        network, (width, height) = read_cfg(path)
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        raw = network.eval()(Tensor(np.zeros((1, height, width, 3), np.float32)))
        assert raw.shape[1] == len(network.priors(width, height).table)


@pytest.mark.parametrize("file_name", ["a.cfg", "a.weights", "a.names"])
@settings(deterministic, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_a_corrupt_file_is_rejected_or_gives_a_model_that_loads(files, tmp_path, file_name, data):
    (names := tmp_path / "a.names").write_text("car\n行人\n", "utf-8")
    original = (tmp_path / file_name).read_bytes()
    (tmp_path / file_name).write_bytes(data.draw(corrupt_bytes(original)))
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    try:
        import_darknet(*files, tmp_path, names=names)
    except InputError as error:
        assert str(error).startswith(str(tmp_path))
    else:
        assert len(load_model(tmp_path).classes) == 2
    finally:
        (tmp_path / file_name).write_bytes(original)


@pytest.mark.parametrize("value", [0, -1, 3, 3000, 10**9, None, "x"])
@pytest.mark.parametrize(
    ("index", "name"), [(0, "padding"), (0, "slope"), (1, "size"), (1, "stride"), (-1, "stride")]
)
def test_a_detector_with_a_changed_layer_is_rejected_or_runs(files, tmp_path, index, name, value):
    arrays, header = read_tensors(path := import_darknet(*files, tmp_path).model)
    header["architecture"]["arguments"]["layers"][index]["arguments"][name] = value
    write_tensors(tmp_path / "model.safetensors", arrays, header)
    try:
        model = load_model(path)
    except InputError as error:
        assert str(error).startswith(path)
    else:
        assert np.isfinite(Finder(model)(Image.new("RGB", (64, 32))).xyxy).all()
