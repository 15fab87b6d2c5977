"""A test case for every operation, with its PyTorch equivalent."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from scratchnet import Function, Tensor, apply, concatenate, nn, ops
from scratchnet.ops.loss import DetectionLoss
from tests.backends import detections


def list_operations():
    return {
        member
        for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
        for member in vars(importlib.import_module(module.name)).values()
        if isinstance(member, type) and issubclass(member, Function)
        if member.forward is not Function.forward
    }


class Case(NamedTuple):
    inputs: list  # shapes to fill at random, or arrays
    run: Callable
    reference: Callable | None = (
        None  # takes `torch` first; None if `run` works on both libraries' tensors
    )

    def make_arrays(self, rng):
        arrays = (rng.standard_normal(x) if isinstance(x, tuple) else x for x in self.inputs)
        return [np.asarray(x, np.float32) for x in arrays]

    def run_in_pytorch(self, torch, *inputs):
        return self.reference(torch, *inputs) if self.reference else self.run(*inputs)


POSITIVE = np.linspace(0.5, 3, 12).reshape(3, 4)
ROWS, MASK = np.array([2, 0, 2, 2]), POSITIVE % 1 < 0.5
LABELS = np.array([4, 0, 0, 2])
RUNNING_STATS = {"running_mean": np.linspace(-1, 1, 6), "running_var": np.linspace(0.5, 2, 6)}


def apply_in_nchw(operation, x):
    return operation(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def torch_conv2d(torch, x, weight, bias=None, **geometry):
    kernels = weight.permute(3, 2, 0, 1).contiguous()
    return apply_in_nchw(lambda x: torch.conv2d(x.contiguous(), kernels, bias, **geometry), x)


def torch_batch_norm(torch, x, norm_weight, bias, training):
    running = (torch.tensor(values) for values in RUNNING_STATS.values())
    flat = torch.nn.functional.batch_norm(x.reshape(-1, 6), *running, norm_weight, bias, training)
    return flat.reshape(x.shape)


def make_batch_norm(norm_weight, bias, training):
    norm = nn.BatchNorm(6).train(training)
    norm.weight, norm.bias = norm_weight, bias
    for name, values in RUNNING_STATS.items():
        setattr(norm, name, Tensor(values.astype(norm_weight.dtype), backend=norm_weight.backend))
    return norm


def make_attention_case(gate_type, shape):
    """Its inputs are x, the residual, and the weights of the channel gate and the spatial one."""
    channels = shape[3]

    def run(x, residual, fc1_weight, fc2_weight, kernel):
        gate = gate_type(channels).to(x.backend, x.dtype)
        gate.fc1, gate.fc2 = (partial(nn.linear, weight=w) for w in (fc1_weight, fc2_weight))
        gate.spatial = partial(nn.conv2d, weight=kernel, padding=1)
        return gate(x, residual) + kernel.sum()

    def reference(torch, x, residual, fc1_weight, fc2_weight, kernel):
        logits = (x.mean((1, 2), True) @ fc1_weight).relu() @ fc2_weight
        if gate_type is nn.CBAM:
            x = x * (logits + (x.amax((1, 2), True) @ fc1_weight).relu() @ fc2_weight).sigmoid()
            logits = torch_conv2d(torch, torch.stack([x.mean(3), x.amax(3)], 3), kernel, padding=1)
        return (x * logits.sigmoid() + residual).relu() + kernel.sum()

    return Case([shape, shape, (channels, 3), (3, channels), (3, 3, 2, 1)], run, reference)


def make_covariance_case(shape, iterations=None):
    def reference(torch, x):
        rows = x.flatten(1, 2)
        rows = (rows - rows.mean(1, True)) / rows.shape[1] ** 0.5
        if iterations:
            trace, identity = rows.square().sum((1, 2), True), torch.eye(shape[3]).double()
            y, z = rows.mT @ rows / trace, identity
            for _ in range(iterations):
                y, z = y @ (3 * identity - z @ y) / 2, (3 * identity - z @ y) @ z / 2
            root = y * trace.sqrt()
        else:
            _, s, v = torch.linalg.svd(rows, full_matrices=False)
            s, v = s[:, : rows.shape[1] - 1], v[:, : rows.shape[1] - 1]  # centering costs a rank
            root = v.mT @ (s[..., None] * v)
        return root[:, *np.triu_indices(shape[3])]

    return Case([shape], nn.CovariancePool(iterations), reference)


def make_conv_case(image, kernels, **geometry):
    return Case(
        [image, kernels, kernels[-1:]],
        lambda *inputs: nn.conv2d(*inputs, **geometry),
        lambda torch, *inputs: torch_conv2d(torch, *inputs, **geometry),
    )


def make_batch_norm_case(shape, training):
    return Case(
        [shape, (6,), (6,)],
        lambda x, norm_weight, bias: make_batch_norm(norm_weight, bias, training)(x),
        lambda torch, *inputs: torch_batch_norm(torch, *inputs, training),
    )


def torch_focused_standardize(torch, x):
    y_offsets, x_offsets = x.new_tensor([-1, 0, 1]) / 3, x.new_tensor([-3, -1, 1, 3]) / 8
    weights = (
        torch.outer((-8 * y_offsets**2).softmax(0), (-8 * x_offsets**2).softmax(0))[..., None] / 3
    )
    centered = x - (x * weights).sum((1, 2, 3), keepdim=True)
    variance = (centered**2 * weights).sum((1, 2, 3), keepdim=True)
    return 2 * torch.tanh(centered / (variance + 0.01).sqrt() / 2)


def make_conv_norm_case(training, negative_slope, with_residual):
    def run(x, weight, norm_weight, bias, *residual):
        layer = nn.ConvNorm(8, 6, negative_slope=negative_slope)
        layer.weight, layer.norm = weight, make_batch_norm(norm_weight, bias, training)
        return layer(x, *residual)

    def reference(torch, x, weight, norm_weight, bias, residual=0):
        y = torch_batch_norm(
            torch, torch_conv2d(torch, x, weight, padding=1), norm_weight, bias, training
        )
        return torch.nn.functional.leaky_relu(y + residual, negative_slope)

    residual = [(2, 5, 4, 6)] if with_residual else []
    return Case([(2, 5, 4, 8), (3, 3, 8, 6), (6,), (6,), *residual], run, reference)


def make_residual_block_case(inputs, stride, pool, training=True):
    kernels = [(3, 3, inputs, 6), (3, 3, 6, 6), (1, 1, inputs, 6)][: 2 if inputs == 6 else 3]

    def run(x, *params):
        block = nn.ResidualBlock(inputs, 6, 6, stride, pool)
        for i, layer in enumerate([block.first, block.second, block.shortcut][: len(kernels)]):
            layer.weight, norm_weight, bias = params[3 * i : 3 * i + 3]
            layer.norm = make_batch_norm(norm_weight, bias, training)
        return block(x)

    def reference(torch, x, *params):
        def layer(x, weight, norm_weight, bias, **geometry):
            return torch_batch_norm(
                torch, torch_conv2d(torch, x, weight, **geometry), norm_weight, bias, training
            )

        hidden = layer(x, *params[:3], stride=stride, padding=1).relu()
        residual = layer(x, *params[6:], stride=stride) if params[6:] else x
        y = (layer(hidden, *params[3:6], padding=1) + residual).relu()
        pools = {"max": torch.nn.MaxPool2d(2), "average": torch.nn.AvgPool2d(2)}
        return apply_in_nchw(pools[pool], y) if pool else y

    params = [shape for weight in kernels for shape in (weight, (6,), (6,))]
    return Case([(2, 4 * stride, 4, inputs), *params], run, reference)


def make_pool_case(name, *geometry):
    return Case(
        [(2, 6, 8, 3)],
        lambda x: getattr(nn, name)(x, *geometry),
        lambda torch, x: apply_in_nchw(
            lambda x: getattr(torch.nn.functional, name)(x, *geometry), x
        ),
    )


def make_cross_entropy_case(label_smoothing):
    return Case(
        [(4, 5)],
        lambda x: nn.cross_entropy(x, LABELS, label_smoothing=label_smoothing),
        lambda torch, x: torch.nn.functional.cross_entropy(
            x, torch.tensor(LABELS), label_smoothing=label_smoothing
        ),
    )


def apply_dropout(x):
    with nn.seeded(0):
        return nn.Dropout(0.5).to(x.backend)(x)


def torch_dropout(torch, x):
    """PyTorch draws other numbers, so it is told which elements are kept."""
    kept = apply_dropout(Tensor(np.ones(x.shape))).numpy() != 0
    return x * torch.tensor(kept) / 0.5


def apply_shared_branches(x, y):
    hidden = (x * y).tanh()
    return hidden * hidden + hidden.sum(0) * x


def make_detection_loss_case(objective):
    rng = np.random.default_rng(0)
    raw, targets = detections.draw_raw(rng), detections.draw_targets(rng)
    matched_indices, objectness_targets = detections.assign_targets(raw, targets, objective)

    def run(x):
        arrays = map(
            x.backend.asarray,
            (targets, matched_indices, objectness_targets),
            (x.dtype, np.int32, x.dtype),
        )
        return apply(
            DetectionLoss([*arrays], detections.create_priors(x.backend, objective), objective), x
        )

    return Case(
        [raw],
        run,
        lambda torch, x: detections.compute_loss(
            torch, x, targets, matched_indices, objectness_targets, objective
        ),
    )


CASES = {
    "add": Case([(3, 4), (3, 4)], lambda a, b: a + b),
    "add, both broadcast": Case([(2, 1, 4), (3, 1)], lambda a, b: a + b),
    "subtract": Case([(4,), (3, 4)], lambda a, b: a - b),
    "multiply": Case([(3, 1), (1, 4)], lambda a, b: a * b),
    "multiply by a scalar tensor": Case([(3, 4), ()], lambda a, b: a * b),
    "multiply by itself": Case([(3, 4)], lambda x: x * x),
    "scalars only": Case([(), ()], lambda a, b: (a * b - a).exp()),
    "divide": Case([(2, 1, 4), POSITIVE], lambda a, b: a / b),
    "numbers on the right": Case([(3, 4)], lambda x: ((x + 1) * 2.5 - 3) / 4),
    "numbers on the left": Case([POSITIVE], lambda x: 1 + 2 * (3 - 4 / x)),
    "negate": Case([(3, 4)], lambda x: -x),
    "cube": Case([(3, 4)], lambda x: x**3),
    "negative power": Case([POSITIVE], lambda x: x**-1.5),
    "powers at zero": Case([np.array([0.0, -2, 3])], lambda x: x**0 + x**1 + x**2),
    "sqrt": Case([POSITIVE], lambda x: x.sqrt()),
    "matrix @ matrix": Case([(3, 4), (4, 5)], lambda a, b: a @ b),
    "square @ square": Case([(4, 4), (4, 4)], lambda a, b: a @ b),
    "batch @ batch, broadcast": Case([(2, 1, 3, 4), (3, 4, 2)], lambda a, b: a @ b),
    "batch @ vector": Case([(2, 3, 4), (4,)], lambda a, b: a @ b),
    "vector @ batch": Case([(4,), (2, 4, 3)], lambda a, b: a @ b),
    "vector @ vector": Case([(4,), (4,)], lambda a, b: a @ b),
    "exp": Case([(3, 4)], lambda x: x.exp()),
    "log": Case([POSITIVE], lambda x: x.log()),
    "abs": Case([(3, 4)], lambda x: x.abs()),
    "tanh": Case([(3, 4)], lambda x: x.tanh()),
    "sigmoid": Case([(3, 4)], lambda x: x.sigmoid()),
    "sigmoid, large inputs": Case([np.array([-200.0, -20, 0, 20, 200])], lambda x: x.sigmoid()),
    "relu": Case([(3, 4)], lambda x: x.relu()),
    "leaky relu": Case(
        [(3, 4)], lambda x: x.relu(0.1), lambda torch, x: torch.nn.functional.leaky_relu(x, 0.1)
    ),
    "silu": Case([(3, 4)], nn.SiLU(), lambda torch, x: torch.nn.functional.silu(x)),
    "mish": Case([(3, 4)], nn.Mish(), lambda torch, x: torch.nn.functional.mish(x)),
    "log sigmoid": Case([(3, 4)], nn.LogSigmoid(), lambda torch, x: torch.nn.LogSigmoid()(x)),
    "dropout": Case([(5, 6)], apply_dropout, torch_dropout),
    "cast": Case([(3, 4)], lambda x: x.astype(np.float64), lambda torch, x: x.double()),
    "sum of all": Case([(3, 4)], lambda x: x.sum()),
    "sum over one axis of a cube": Case([(3, 3, 3)], lambda x: x.sum(1)),
    "sum, axes kept": Case([(2, 3, 4)], lambda x: x.sum((0, -1), True)),
    "mean of all": Case([(3, 4)], lambda x: x.mean()),
    "mean over two axes": Case([(2, 3, 4)], lambda x: x.mean((-1, 0))),
    "max of all": Case([(3, 4)], lambda x: x.max()),
    "max": Case([(2, 3, 4)], lambda x: x.max((0, 2)), lambda torch, x: x.amax((0, 2))),
    "min": Case([(3, 4)], lambda x: x.amin(-1, True), lambda torch, x: x.amin(-1, True)),
    "log softmax": Case([(2, 3, 4)], lambda x: x.log_softmax(1)),
    "log softmax, large inputs": Case(
        [np.array([[900.0, 901, -900]])], lambda x: x.log_softmax(-1)
    ),
    "softmax": Case([(3, 4)], lambda x: x.softmax(-1)),
    "cross-entropy": make_cross_entropy_case(label_smoothing=0),
    "cross-entropy, smoothed": make_cross_entropy_case(label_smoothing=0.1),
    "cross-entropy of soft targets": Case(
        [(3, 4), POSITIVE / 7],
        nn.cross_entropy,
        lambda torch, *inputs: torch.nn.functional.cross_entropy(*inputs),
    ),
    "reshape": Case([(2, 3, 4)], lambda x: x.reshape(4, -1)),
    "reshape of a view": Case([(3, 4)], lambda x: x.T.reshape((2, 6))),
    "permute a cube": Case([(3, 3, 3)], lambda x: x.permute(1, 2, 0)),
    "permute by negative axes": Case([(2, 3, 4)], lambda x: x.permute(-1, 0, -2)),
    "slices": Case([(3, 4, 5)], lambda x: x[1:, None, ..., ::2]),
    "reversal": Case([(3, 4)], lambda x: x[:, ::-1], lambda torch, x: x.flip(1)),
    "one element": Case([(3, 4)], lambda x: x[1, -1]),
    "repeated rows": Case([(3, 4)], lambda x: x[ROWS]),
    "repeated indices, by lists": Case([(3, 4)], lambda x: x[[0, 2, 0], [1, 3, 1]]),
    "a slice and an array": Case([(3, 4)], lambda x: x[1:, ROWS]),
    "mask": Case([(3, 4)], lambda x: x[MASK]),
    "concatenate": Case(
        [(2, 3), (2, 1)],
        lambda a, b: concatenate([a, b, a], -1),
        lambda torch, a, b: torch.cat([a, b, a], -1),
    ),
    "shared branches": Case([(3, 4), (4,)], apply_shared_branches),
    "linear": Case([(2, 3, 4), (4, 5), (5,)], nn.linear, lambda torch, x, w, b: x @ w + b),
    "linear, no bias": Case([(3, 4), (4, 4)], nn.linear, lambda torch, x, w: x @ w),
    "convolution 3x3": make_conv_case((2, 6, 5, 8), (3, 3, 8, 4), padding=1),
    "convolution 1x1": make_conv_case((2, 3, 4, 5), (1, 1, 5, 3)),
    "convolution, strided": make_conv_case((2, 7, 6, 3), (3, 3, 3, 4), stride=2, padding=1),
    "convolution, asymmetric": make_conv_case(
        (2, 8, 9, 3), (2, 3, 3, 4), stride=(3, 1), padding=(0, 3), dilation=(1, 2)
    ),
    "convolution in groups": make_conv_case((2, 5, 5, 6), (3, 3, 3, 4), padding=1, groups=2),
    "convolution, depthwise": make_conv_case((2, 5, 5, 3), (3, 3, 1, 6), groups=3),
    "batch norm of images": make_batch_norm_case((2, 3, 4, 6), training=True),
    "batch norm of features": make_batch_norm_case((5, 6), training=True),
    "batch norm in eval": make_batch_norm_case((2, 3, 4, 6), training=False),
    "conv-norm": make_conv_norm_case(training=True, negative_slope=0, with_residual=False),
    "conv-norm, leaky, residual": make_conv_norm_case(
        training=True, negative_slope=0.1, with_residual=True
    ),
    "conv-norm, no activation": make_conv_norm_case(
        training=True, negative_slope=1, with_residual=True
    ),
    "conv-norm in eval": make_conv_norm_case(training=False, negative_slope=0, with_residual=True),
    "residual block": make_residual_block_case(6, stride=1, pool=None),
    "residual block, max pool": make_residual_block_case(8, stride=1, pool="max"),
    "residual block, strided, average pool": make_residual_block_case(3, stride=2, pool="average"),
    "residual block in eval": make_residual_block_case(8, stride=1, pool="max", training=False),
    "max pool 2x2": make_pool_case("max_pool2d", 2),
    "max pool, overlapping": make_pool_case("max_pool2d", 3, 2, 1),
    "max pool, asymmetric": make_pool_case("max_pool2d", (4, 3)),
    "average pool 2x2": make_pool_case("avg_pool2d", 2),
    "average pool, overlapping": make_pool_case("avg_pool2d", 3, (2, 1), 1),
    "global average pool": Case([(2, 3, 4, 5)], nn.GlobalAvgPool(), lambda _, x: x.mean((1, 2))),
    "global max pool": Case([(2, 3, 4, 5)], nn.GlobalMaxPool(), lambda _, x: x.amax((1, 2))),
    "squeeze-and-excite": make_attention_case(nn.SqueezeExcite, (2, 3, 5, 8)),
    "CBAM": make_attention_case(nn.CBAM, (2, 3, 5, 8)),
    "CBAM, odd channels": make_attention_case(nn.CBAM, (1, 6, 7, 5)),
    "covariance pool": make_covariance_case((2, 4, 5, 6)),
    "covariance pool, singular": make_covariance_case((2, 2, 3, 9)),
    "covariance pool, Newton–Schulz": make_covariance_case((2, 2, 3, 9), iterations=5),
    "upsample": Case(
        [(2, 3, 4, 8)],
        nn.Upsample(scale_factor=2),
        lambda _, x: x.repeat_interleave(2, 1).repeat_interleave(2, 2),
    ),
    "resize": Case(
        [(2, 4, 7, 3)],
        nn.Resize(5),
        lambda torch, x: torch.nn.functional.interpolate(
            x.permute(0, 3, 1, 2), 5, mode="bilinear"
        ).permute(0, 2, 3, 1),
    ),
    "upsample, threefold": Case(
        [(1, 2, 3, 5)],
        nn.Upsample(scale_factor=3),
        lambda _, x: x.repeat_interleave(3, 1).repeat_interleave(3, 2),
    ),
    "detection loss, Darknet's": make_detection_loss_case(detections.DARKNET._replace(ignore=0.4)),
    "detection loss, by GIoU": make_detection_loss_case(detections.GIOU),
    "normalize": Case(
        [(2, 3, 4), (4,), POSITIVE[0]],
        lambda *inputs: apply(ops.normalization.Normalize(), *inputs),
        lambda _, x, mean, std: (x - mean) / std,
    ),
    "standardize": Case(
        [(2, 3, 4, 3)],
        nn.Standardize(floor=0.1),
        lambda torch, x: torch.nn.functional.layer_norm(x, x.shape[1:], eps=0.1**2),
    ),
    "standardize, focused and limited": Case(
        [(2, 3, 4, 3)], nn.Standardize(floor=0.1, focus=0.25, limit=2), torch_focused_standardize
    ),
}

# At these points there is no derivative to measure, only a convention to share with PyTorch.
TIES = np.random.default_rng(0).integers(-1, 2, (2, 6, 8, 3))
NONDIFFERENTIABLE_CASES = {
    f"{name}, with ties and zeros": CASES[name]._replace(inputs=[TIES])
    for name in (
        "abs", "relu", "leaky relu", "max", "min", "max of all", "max pool 2x2",
        "max pool, overlapping",
    )
}  # fmt: skip
