"""`scratchnet doctor`: versions and devices, and each kernel checked against its reference."""

import functools
import platform
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
from numpy.linalg import norm
from threadpoolctl import threadpool_info

from scratchnet import Tensor, nn, no_grad, optim
from scratchnet.backends import Array, Backend, Shape, get_backend
from scratchnet.backends.detection import Grid, Objective, Priors
from scratchnet.backends.portable.resampling import MosaicParams, MosaicTables
from scratchnet.data.augment import Augmentation
from scratchnet.errors import InputError
from scratchnet.models import YoloLoss

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 5e-2  # rounding moves a few values across a ReLU, or changes a pool's argmax
UINT8_TOLERANCE = 1e-2  # Pillow rounds to integers after each pass, and a kernel doesn't

type Arrays = list[np.ndarray]
type Case = Callable[[Backend], Arrays]  # returns the values to compare


class _TrainedGate(nn.Module):
    """An attention gate with random weights, since a newly initialized one ignores its input."""

    def __init__(self, gate: nn.Module) -> None:
        self.gate, rng = gate, np.random.default_rng(0)
        for parameter in gate.parameters():
            parameter.data = rng.uniform(-0.5, 0.5, parameter.shape).astype(np.float32)

    def forward(self, x: Tensor) -> Tensor:
        return self.gate(x, x)


LAYERS: dict[str, tuple[Callable[[], nn.Module], Shape]] = {
    "convolution 3×3": (lambda: nn.Conv2d(16, 24, 3, padding=1), (4, 12, 10, 16)),
    "convolution 1×1": (lambda: nn.Conv2d(16, 24, 1), (4, 23, 21, 16)),
    "convolution, strided": (lambda: nn.Conv2d(3, 43, (5, 3), 2, 1), (3, 13, 11, 3)),
    "convolution, wide": (lambda: nn.Conv2d(64, 72, 3, padding=1), (1, 7, 5, 64)),
    "convolution, grouped": (lambda: nn.Conv2d(24, 48, 3, padding=1, groups=3), (2, 7, 5, 24)),
    "convolution, depthwise": (lambda: nn.Conv2d(24, 24, 3, 2, 1, groups=24), (2, 7, 5, 24)),
    "batch norm": (lambda: nn.BatchNorm(24), (4, 6, 6, 24)),
    "conv + norm + ReLU": (lambda: nn.ConvNorm(16, 24), (4, 8, 8, 16)),
    "residual block": (lambda: nn.ResidualBlock(8, 16, 24, pool="average"), (4, 8, 8, 8)),
    "max pool": (lambda: nn.MaxPool2d(2), (4, 8, 8, 16)),
    "average pool": (lambda: nn.AvgPool2d(2), (4, 8, 8, 16)),
    "max pool 3×3": (lambda: nn.MaxPool2d(3, 2, 1), (4, 9, 8, 16)),
    "average pool 3×3": (lambda: nn.AvgPool2d(3, 1, 1), (4, 9, 8, 16)),
    "upsampling": (nn.Upsample, (4, 5, 3, 16)),
    "resizing": (lambda: nn.Resize(7, 0.9), (2, 11, 11, 3)),
    "squeeze and excitation": (lambda: _TrainedGate(nn.SqueezeExcite(24, 2)), (4, 7, 6, 24)),
    "CBAM": (lambda: _TrainedGate(nn.CBAM(24, 2)), (4, 7, 6, 24)),
    "covariance, eigenvalues": (nn.CovariancePool, (3, 4, 5, 43)),
    "covariance, large": (nn.CovariancePool, (1, 20, 20, 259)),
    "covariance, Newton–Schulz": (lambda: nn.CovariancePool(5), (3, 4, 5, 43)),
    "linear": (lambda: nn.Linear(96, 43), (5, 96)),
    "linear, split-K": (lambda: nn.Linear(2056, 43), (5, 2056)),
    "convolution, transposed": (lambda: nn.ConvTranspose2d(16, 24, 4, 2, 1), (2, 7, 5, 16)),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d(3), (2, 7, 5, 16)),
    "layer norm": (lambda: nn.LayerNorm(43), (3, 11, 43)),
    "softmax and its gradient": (lambda: nn.Softmax(1), (3, 43, 5)),
    "transformer layer": (
        lambda: nn.TransformerEncoderLayer(48, 2, 72, 0, "gelu", batch_first=True, norm_first=True),
        (2, 70, 48),
    ),
    "dropout": (lambda: nn.Dropout(0.3), (5, 96)),
    "standardize": (nn.Standardize, (4, 8, 8, 3)),
}


@dataclass(frozen=True)
class KernelCheck:
    """The result of one case on one device."""

    device: str
    name: str
    error: float  # relative to the portable back end, in values and in gradients
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def run_diagnostics(device: str = "auto") -> tuple[dict[str, str], list[KernelCheck]]:
    """Return the versions and devices by name, and the result of each kernel check on `device`.

    With `auto`, check the CPU, and the GPU too if one works.
    """
    blas = ", ".join(
        f"{library['internal_api']} {library['version']} {library.get('architecture', '')}"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    )
    environment = {
        **{name: version(name) for name in ("scratchnet", "numpy", "pillow")},
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "blas": blas or "the system's",
    }
    backends = [get_backend("cpu" if device == "auto" else device)]
    if device == "auto":
        try:
            backends.append(get_backend("cuda"))
        except InputError as error:
            environment["cuda"] = str(error)
    environment |= {backend.name: backend.description for backend in backends}
    return environment, [check for backend in backends for check in check_kernels(backend)]


def check_kernels(backend: Backend, names: Iterable[str] | None = None) -> Iterator[KernelCheck]:
    """Compare `backend` with the portable one on the `CASES` of these `names`, by default all."""
    default_tolerance = FLOAT16_TOLERANCE if backend.initial_loss_scale else FLOAT32_TOLERANCE
    for name in CASES if names is None else names:
        run_case = CASES[name]
        pairs = zip(run_case(backend), run_case(get_backend("portable")), strict=True)
        errors = [norm(actual - expected) / norm(expected) for actual, expected in pairs]
        tolerance = UINT8_TOLERANCE if run_case is _run_mosaic_rendering else default_tolerance
        yield KernelCheck(backend.name, name, float(np.max(errors)), tolerance)


def _run_layer(create_layer: Callable[[], nn.Module], shape: Shape, backend: Backend) -> Arrays:
    """Return a layer's outputs in training, in evaluation and folded, and its gradients."""
    rng = np.random.default_rng(0)
    with nn.seeded(rng):
        layer = create_layer().to(backend)
    x = Tensor(rng.standard_normal(shape, np.float32), True, backend)
    y = layer(x)
    y.backward(rng.standard_normal(y.shape, np.float32))
    with no_grad():
        outputs = y, layer.eval()(x), nn.fold(layer)(x)
    results = [*outputs, x.grad, *(parameter.grad for parameter in layer.parameters())]
    return [tensor.numpy().astype(np.float64) for tensor in results if tensor is not None]


def _run_optimizer(create_optimizer: Callable[..., optim.Optimizer], backend: Backend) -> Arrays:
    """Return the change in some logits after three steps on their cross-entropy."""
    start = np.random.default_rng(0).standard_normal((7, 43), np.float32)
    logits = nn.Parameter(start, backend=backend)
    optimizer = create_optimizer([logits], 0.1, weight_decay=0.01)
    loss_scale = optim.LossScale(backend)
    for _ in range(3):
        optimizer.zero_grad()
        nn.cross_entropy(logits, np.arange(7)).backward(loss_scale.scale)
        optimizer.step(loss_scale)
    return [logits.numpy() - start]


def _run_detection(objective: Objective, backend: Backend) -> Arrays:
    """Return the YOLO loss and its gradient, and the boxes from fused and from separate NMS."""
    rng, grids = np.random.default_rng(0), [Grid(8, ((6, 9), (15, 11), (21, 30)), 2.5)]
    priors = Priors.from_grids(grids, 88, 72, backend.create_constant)
    raw = Tensor(rng.standard_normal((2, len(priors.table), 8), np.float32), True, backend)
    corners, labels = rng.uniform(0, 50, (2, 7, 2)), rng.integers(-1, 3, (2, 7))
    targets = np.dstack([corners, corners + rng.uniform(4, 22, corners.shape), labels])
    loss = YoloLoss(priors, objective)(raw, Tensor(targets.astype(np.float32), backend=backend))
    loss.backward()
    assert raw.grad is not None
    nms_arguments = 0.3, 0.45, 40  # score threshold, IoU threshold, maximum detections
    boxes = backend.detect_boxes([raw.data], priors, *nms_arguments)
    kept = backend.nms(backend.decode_boxes(raw.data, priors), *nms_arguments)
    return [loss.numpy(), raw.grad.numpy(), backend.to_host(boxes), backend.to_host(kept)]


def _run_augmentation(backend: Backend) -> Arrays:
    """Return some images after random augmentation, and after test-time zooms."""
    rng = np.random.default_rng(0)
    images = backend.asarray(rng.integers(0, 256, (4, 16, 16, 3), np.uint8))
    transform = Augmentation(rotation=20, zoom=0.2, tint=0.2, blur=1, shade=1, cover=1, mirror=True)
    augmented = transform.apply(backend, images, np.arange(4), rng, side=13)
    return [backend.to_host(augmented), backend.to_host(backend.zoom_images(images, (0.9, 1.2)))]


def _run_softmax(backend: Backend) -> Arrays:
    """Return the log-softmax of some logits."""
    logits = np.random.default_rng(0).standard_normal((7, 43), np.float32)
    return [backend.to_host(backend.log_softmax(backend.asarray(logits), 1))]


def _run_attention(backend: Backend) -> Arrays:
    """Return masked, causal attention with dropout and heads of 64 features, and its gradients."""
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((4, 1, 2, 131, 64), np.float32)
    query, key, value, grad = map(backend.asarray, arrays)
    mask = backend.asarray(rng.random((1, 1, 131, 131)) < 0.8)
    dropout = 0.1, backend.asarray(np.ones(2, np.uint32))
    y, backward_fn = backend.attention(query, key, value, mask, True, 0.125, dropout)
    return [backend.to_host(array).astype(np.float32) for array in (y, *backward_fn(grad))]


def _run_sort(backend: Backend) -> Arrays:
    """Return the order that sorts some indices, and the sums of the rows with equal ones."""
    rng = np.random.default_rng(0)
    indices = backend.asarray(rng.integers(0, 43, 300))
    total = backend.scatter_add_rows(43, indices, backend.asarray(rng.random((300, 5), np.float32)))
    return [backend.to_host(backend.argsort(indices)), backend.to_host(total)]


def _run_weight_average(backend: Backend) -> Arrays:
    """Return the moving average of a layer's weights after three updates."""
    with nn.seeded(0):
        layer = nn.Linear(19, 43).to(backend)
    average = optim.WeightAverage(layer, 0.9)
    for _ in range(3):
        layer.weight.data *= np.float32(2)
        average.update()
    return [average.model.state_dict()["weight"]]


def _run_epoch_progress(backend: Backend) -> Arrays:
    """Return the step index, loss sum and learning rate after a step, and two finiteness checks."""
    loss, total_loss, lr = (backend.asarray(np.array(value, np.float32)) for value in (1.5, 2, 0))
    step_index = backend.asarray(np.ones(1, np.int32))
    lr_table = backend.asarray(np.array([0.1, 0.2, 0.3, np.inf], np.float32))
    backend.advance_step(step_index, loss, total_loss, lr_table, lr)
    is_finite = [backend.are_finite([lr_table[:length]]) for length in (3, 4)]
    return [*map(backend.to_host, (step_index, total_loss, lr)), np.array(is_finite, np.float32)]


def _sample_mosaics(backend: Backend) -> tuple[Array, Array]:
    """Sample six mosaics from two source images of 41×30 pixels, with one box each."""
    tables = MosaicTables(
        sources=np.array([[41, 30, 0, 1], [41, 30, 1, 1]], np.int32),
        boxes=np.array([[3.0, 4, 20, 25, 0], [17, 9, 38, 21, 2]]),
        subjects=np.array([[0, 0], [1, 1]], np.int32),
        source_cdf=np.array([1.0, 2]),
        subject_cdf=np.array([1.0, 3]),
    )
    params = MosaicParams(27, 4, 0.5, 0.5, 0.2, 0.3, 1, 0.1, 0.3, 0.1, 0.4, 0.3, 2)
    key, step_index = (backend.asarray(np.ones(1, dtype)) for dtype in (np.uint32, np.int32))
    tables = MosaicTables(*map(backend.create_constant, tables))
    return backend.sample_mosaics(tables, params, key, step_index, 6)


def _run_mosaic_sampling(backend: Backend) -> Arrays:
    """Return the pieces and the target boxes of the sampled mosaics."""
    return [*map(backend.to_host, _sample_mosaics(backend))]


def _run_mosaic_rendering(backend: Backend) -> Arrays:
    """Return the sampled mosaics, rendered from random source images."""
    images = np.random.default_rng(0).integers(0, 256, (2, 30, 41, 3), np.uint8)
    sources, (pieces, _) = backend.load_sources([*images]), _sample_mosaics(backend)
    return [backend.to_host(backend.render_pieces(sources, pieces, (27, 27)))]


CASES: dict[str, Case] = {
    **{name: functools.partial(_run_layer, *case) for name, case in LAYERS.items()},
    "softmax": _run_softmax,
    "attention": _run_attention,
    "sorting and scatter-add": _run_sort,
    "cross-entropy and SGD": functools.partial(
        _run_optimizer, functools.partial(optim.SGD, momentum=0.9)
    ),
    "cross-entropy and AdamW": functools.partial(_run_optimizer, optim.AdamW),
    "cross-entropy and RMSprop": functools.partial(_run_optimizer, optim.RMSprop),
    "weight average": _run_weight_average,
    "epoch progress": _run_epoch_progress,
    "augmentation": _run_augmentation,
    "mosaic sampling": _run_mosaic_sampling,
    "mosaic rendering": _run_mosaic_rendering,
    "detection, Darknet's": functools.partial(_run_detection, Objective()),
    "detection, by overlap": functools.partial(_run_detection, Objective(2, 2, 1, True, 3)),
}
