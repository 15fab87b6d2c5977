"""YOLOv4, YOLOv4-tiny and YOLOv7-tiny from import to export, and Darknet's multi-label rule."""

import numpy as np
import pytest
from PIL import Image

from scratchnet import Tensor, get_backend, models, nn, no_grad
from scratchnet.data.classes import ImageClass
from scratchnet.data.images import read_image
from scratchnet.detection.darknet import compute_weights_size, import_darknet, read_cfg
from scratchnet.detection.predictor import Finder, load_model
from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet.models.detector import BoundedHead, Detector
from scratchnet_apps.demo.synthetic import write_street_dataset
from scratchnet_apps.detect import training
from scratchnet_apps.detect.evaluation import evaluate
from scratchnet_apps.detect.planning import replace_heads
from scratchnet_apps.export.exporter import export_model
from tests.apps.conftest import skip_detection_plots
from tests.apps.detect.darknet_networks import NETWORKS, write_cfg, write_random_weights
from tests.apps.detect.darknet_reference import run_darknet
from tests.apps.detect.test_darknet import assert_decodes_as_opencv
from tests.backends import detections
from tests.data.samples import get_shared_data

PIXELS = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with each network's cfg and weights, and its model in a subdirectory."""
    directory = tmp_path_factory.mktemp("darknet")
    for name in NETWORKS:
        cfg = write_cfg(directory, name, len(PIXELS))
        import_darknet(cfg, write_random_weights(cfg, PIXELS), directory / name)
    return directory


def get_rows(boxes):
    return np.column_stack([boxes.xyxy, boxes.confidences, boxes.labels])


@pytest.mark.parametrize(
    ("name", "published_byte_count"),
    [("yolov4", 257_717_640), ("yolov4-tiny", 24_251_276), ("yolov7-tiny", 24_967_560)],
)
def test_a_full_size_cfg_needs_the_published_weights_size(name, published_byte_count, tmp_path):
    network, _ = read_cfg(write_cfg(tmp_path, name, 416, class_count=80, width_divisor=1))
    assert compute_weights_size(network) == published_byte_count


@pytest.mark.parametrize("name", NETWORKS)
def test_every_box_and_class_score_matches_the_reference(name, directory):
    expected = run_darknet(directory / f"{name}.cfg", directory / f"{name}.weights", PIXELS)
    network = nn.fold(load_model(directory / name).network)
    raw = network(Tensor(PIXELS[None] / np.float32(255))).data
    rows = network.backend.decode_multi_label(raw, network.priors(96, 96)).reshape(3, -1, 6)
    np.testing.assert_allclose(rows[0, :, :4], expected[:, :4], rtol=1e-4, atol=0.01)
    np.testing.assert_allclose(rows[..., 4].T, expected[:, 4:], atol=1e-4)


@pytest.mark.parametrize("name", ["yolov4", "yolov4-tiny", "yolov7-tiny"])
def test_every_prediction_matches_opencv(name, directory):
    cv2 = pytest.importorskip("cv2", reason="needs OpenCV to compare with")
    files = directory / f"{name}.cfg", directory / f"{name}.weights"
    assert_decodes_as_opencv(cv2, *files, load_model(directory / name).network, PIXELS)


@pytest.mark.parametrize("name", ["yolov4-tiny", "variations"])
def test_an_export_detects_the_same_boxes_as_predict_in_both_runtimes(name, directory, tmp_path):
    from tests.conformance.onnx_runtime import predict_onnx, run_in_opencv, run_onnx

    export_model(directory / name, path := tmp_path / "a.onnx")
    image = Image.fromarray(PIXELS)
    expected = get_rows(Finder(load_model(directory / name))(image))
    assert len(np.unique(expected[:, :4], axis=0)) < len(expected)  # some boxes have two classes
    actual = predict_onnx.find_whole(*predict_onnx.load_model(path), image)
    assert actual.shape == expected.shape
    assert np.abs(actual[:, None] - expected).max(2).min(0).max() < 1e-3
    np.testing.assert_allclose(
        run_in_opencv(path, PIXELS[None], "boxes")[0],
        run_onnx(path, PIXELS[None])["boxes"],
        atol=1e-3,
    )


def test_a_multi_label_export_takes_any_size_and_batch_when_tiled(directory, tmp_path, rng):
    from tests.conformance.onnx_runtime import run_onnx

    export_model(directory / "variations", tmp_path / "a.onnx", tile=96)
    pixels = rng.integers(256, size=(2, 48, 112, 3), dtype=np.uint8)
    network = load_model(directory / "variations").network
    raw = network(Tensor(pixels / np.float32(255))).data
    expected = network.backend.decode_multi_label(raw, network.priors(112, 48))
    np.testing.assert_allclose(run_onnx(tmp_path / "a.onnx", pixels)["boxes"], expected, atol=1e-3)


def test_a_model_saved_as_a_plain_detector_keeps_one_class_for_each_box(directory, tmp_path):
    arrays, header = read_tensors(directory / "yolov4-tiny" / "model.safetensors")
    header["architecture"]["type"] = "Detector"
    write_tensors(tmp_path / "model.safetensors", arrays, header)
    boxes = Finder(load_model(tmp_path))(Image.fromarray(PIXELS))
    assert len(np.unique(boxes.xyxy, axis=0)) == len(boxes) > 10


def test_a_published_model_keeps_every_class_over_the_threshold(tmp_path):
    cv2 = pytest.importorskip("cv2", reason="needs OpenCV to compare with")
    files = [
        get_shared_data("darknet") / f"yolo-fastest-1.1-xl.{kind}" for kind in ("cfg", "weights")
    ]
    import_darknet(*files, tmp_path)
    image, model = (
        read_image(files[0].with_name("dog.jpg")).resize((320, 320)),
        load_model(tmp_path),
    )
    for norm in (module for module in model.network.modules() if isinstance(module, nn.BatchNorm)):
        norm.eps = 1e-6  # OpenCV's
    peer = cv2.dnn.readNetFromDarknet(*map(str, files))
    peer.setInput(cv2.dnn.blobFromImage(np.asarray(image), 1 / 255))
    rows = np.vstack(peer.forward(peer.getUnconnectedOutLayersNames())).astype(float)
    indices, labels = np.nonzero(rows[:, 5:] > 0.21)  # OpenCV zeroes scores up to 0.2
    xywh = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])[indices] * 320
    scores = rows[indices, 5 + labels]
    kept = cv2.dnn.NMSBoxesBatched(xywh, scores, labels, 0.21, 0.45)
    assert (labels[kept] != rows[indices[kept], 5:].argmax(1)).any()  # a box's second class
    actual = Finder(model, 0.21)(image)
    assert actual.labels.tolist() == labels[kept].tolist()
    np.testing.assert_allclose(actual.confidences, scores[kept], atol=1e-4)


def test_the_loss_of_a_bounded_head_is_that_of_darknets_new_coords(rng):
    """The reference decodes the convolution's own logits, and autograd gives its gradient."""
    torch = pytest.importorskip("torch", reason="needs PyTorch to compare with")
    backend, objective, logits = get_backend("portable"), detections.GIOU, detections.draw_raw(rng)
    head = BoundedHead(8, detections.CLASSES, 8, [(1, 1)]).to(backend, np.float64)
    head.convolution.weight.data[...] = np.eye(8)
    x, targets = Tensor(np.float64(logits), True, backend), np.float64(detections.draw_targets(rng))
    raw, priors = head(x[:, None]), detections.create_priors(backend, objective)
    loss = models.YoloLoss(priors, objective)(raw, Tensor(targets, backend=backend))
    loss.backward()

    peer_x = torch.tensor(np.float64(logits), requires_grad=True)
    log_sizes = (4 * peer_x[..., 2:4].sigmoid() ** 2).log()
    peer_raw = torch.cat([peer_x[..., :2], log_sizes, peer_x[..., 4:]], -1)
    matches = detections.assign_targets(peer_raw.detach().numpy(), targets, objective)
    expected = detections.compute_loss(torch, peer_raw, targets, *matches, objective) / 16
    expected.backward()
    assert loss.item() == pytest.approx(expected.item())
    np.testing.assert_allclose(x.grad.numpy(), peer_x.grad.numpy(), atol=1e-9)


def test_fine_tuning_starts_from_the_same_box_sizes_with_one_class_for_each_box(directory):
    model = load_model(directory / "yolov7-tiny")
    network = replace_heads(model, [ImageClass("1", "1"), ImageClass("tram", "tram")], 2.5).eval()
    assert type(network) is Detector
    with no_grad():
        actual, expected = (
            each(Tensor(PIXELS[None] / np.float32(255))).numpy()
            for each in (network, model.network)
        )
    np.testing.assert_allclose(actual[..., 2:6], expected[..., [2, 3, 4, 6]], atol=1e-5)


def test_an_imported_model_is_fine_tuned_and_evaluated(directory, tmp_path, monkeypatch):
    skip_detection_plots(monkeypatch)
    write_street_dataset(data := tmp_path / "data", {"train": 4, "test": 2})
    start = directory / "variations"
    training.train(data, tmp_path / "run", start=start, epochs=2, batch_size=2, validation=0)
    model = load_model(tmp_path / "run")
    assert [type(head) for head in model.network.heads] == [BoundedHead]
    first_weights = (each.network.layers[0].weight.numpy() for each in (model, load_model(start)))
    assert not np.array_equal(*first_weights)  # the gradient passed through every layer
    assert evaluate(data, model).images == 2
