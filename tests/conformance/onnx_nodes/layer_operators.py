"""ONNX's neural-network operators, in scratchnet. ONNX's images have channels second."""

import functools

import scratchnet as sn
import scratchnet.nn.functional as F
from tests.conformance.onnx_nodes.variants import require

MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def with_channels_last(run):
    """Move the channels of the first input to the end for `run`, and those of its output back."""

    @functools.wraps(run)
    def run_transposed(x, *inputs, **attributes):
        require(x.ndim < 5, "three spatial axes")
        return run(x.movedim(1, -1), *inputs, **attributes).movedim(-1, 1)

    return run_transposed


def get_padding(x, kernel_shape, strides, pads, auto_pad):
    """Return the padding of each spatial axis, if it is the same at both ends."""
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[1:-1], kernel_shape, strides, strict=True)
        totals = [(n - 1) // stride * stride + kernel - n for n, kernel, stride in axes]
        pads = [n // 2 for n in totals] + [n - n // 2 for n in totals]
    pads = pads or [0] * 2 * len(kernel_shape)
    require(pads[: len(pads) // 2] == pads[len(pads) // 2 :], "asymmetric padding")
    return pads[: len(pads) // 2]


@with_channels_last
def run_conv(x, weight, *, kernel_shape, strides=(1, 1), pads=None, auto_pad=""):
    padding = get_padding(x, kernel_shape, strides, pads, auto_pad)
    return F.conv2d(x, weight.permute(2, 3, 1, 0), None, strides, padding)


@with_channels_last
def run_conv_transpose(x, weight, *, pads=None, output_padding=0, dilations=1, group=1, **options):
    kernel_shape, strides = weight.shape[2:], options.get("strides", [1] * (x.ndim - 2))
    require("auto_pad" not in options, "asymmetric padding")
    padding = get_padding(x, kernel_shape, strides, pads, "")
    if output_shape := options.get("output_shape"):
        axes = zip(output_shape, x.shape[1:-1], strides, kernel_shape, strict=True)
        output_padding = [m - (n - 1) * stride - kernel for m, n, stride, kernel in axes]
    convolve = getattr(F, f"conv_transpose{x.ndim - 2}d")
    weight = weight.permute(*range(2, x.ndim), 1, 0)
    return convolve(x, weight, None, strides, padding, output_padding, group, dilations)


@with_channels_last
def run_pool(x, *, kind, kernel_shape, strides=None, pads=None, auto_pad="", **options):
    require("dilations" not in options, "a dilated pool")
    require(x.is_floating_point(), "a pool of integers")
    strides = strides or [1] * len(kernel_shape)
    padding = get_padding(x, kernel_shape, strides, pads, auto_pad)
    is_small = all(2 * p <= kernel for p, kernel in zip(padding, kernel_shape, strict=True))
    require(is_small, "padding of more than half of the window")
    flags = {"ceil_mode": bool(options.get("ceil_mode"))}
    if kind == "avg":
        flags["count_include_pad"] = bool(options.get("count_include_pad"))
    return getattr(F, f"{kind}_pool{x.ndim - 2}d")(x, kernel_shape, strides, padding, **flags)


@with_channels_last
def run_resize(x, roi, scales, sizes=None, *, mode, axes=(0, 1, 2, 3), **options):
    transform = options.pop("coordinate_transformation_mode", "half_pixel")
    require(not options, "antialiasing, or another rounding, filter or aspect rule")
    require(transform in ("half_pixel", "align_corners"), "another coordinate transformation")
    by_axis = dict(zip(axes, (scales if sizes is None else sizes).tolist(), strict=True))
    factors = by_axis[2], by_axis[3]
    arguments = {"scale_factor" if sizes is None else "size": factors}
    if mode == "nearest":
        require(sizes is None and all(f % 1 == 0 for f in factors), "ties rounded down")
        return F.interpolate(x, **arguments)
    if transform == "align_corners":
        is_integral = all(n * f % 1 == 0 for n, f in zip(x.shape[1:3], factors, strict=True))
        require(is_integral, "aligned corners of a fractional output size")
    return F.interpolate(x, mode=MODES[mode], align_corners=transform != "half_pixel", **arguments)


@with_channels_last
def run_grid_sample(x, grid, mode="linear", padding_mode="zeros", align_corners=0):
    return F.grid_sample(x, grid, MODES[mode], padding_mode, bool(align_corners))


def run_affine_grid(theta, size, align_corners):
    require(len(size) == 4, "three spatial axes")
    count, channels, height, width = size.tolist()
    return F.affine_grid(theta, (count, height, width, channels), bool(align_corners))


def run_pad(x, pads, value=0, axes=None, mode="constant"):
    axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in axes.tolist()]
    mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    require(mode == "constant" or pads.min() >= 0, "cropping and repeating at once")
    require(-pads.min() <= max(x.shape), "cropping more than the input")
    for axis, before, after in zip(axes, *pads.reshape(2, -1).tolist(), strict=True):
        x = F.pad(x, (before, after), mode, float(value), dims=[axis])
    return x


@with_channels_last
def run_batch_norm(x, weight, bias, mean, variance, epsilon=1e-5, training_mode=0):
    return F.batch_norm(x, mean, variance, weight, bias, bool(training_mode), eps=epsilon)


@with_channels_last
def run_group_norm(x, weight, bias, *, num_groups, epsilon=1e-5):
    return F.group_norm(x, num_groups, weight, bias, epsilon)


@with_channels_last
def run_instance_norm(x, weight, bias, epsilon=1e-5):
    return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


def run_attention(query, key, value, mask=None, *cache, is_causal=0, scale=None, **options):
    require(not cache, "a key-value cache")
    head_counts = options.pop("q_num_heads", None), *[options.pop("kv_num_heads", None)] * 2
    require(not options, "soft capping, a local window, or scores as an output")
    if is_packed := query.ndim == 3:
        pairs = zip((query, key, value), head_counts, strict=True)
        query, key, value = (x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in pairs)
    if is_causal and mask is not None:
        is_visible = sn.ones(
            query.shape[2], key.shape[2], dtype=sn.bool, device=query.backend
        ).tril()
        mask = sn.where(is_visible, mask, float("-inf") if mask.is_floating_point() else False)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    is_causal = bool(is_causal) and mask is None
    y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    return y.transpose(1, 2).flatten(2) if is_packed else y


def classify_with(loss):
    def run_loss(x, labels, weight=None, reduction="mean", ignore_index=-100):
        return loss(
            x.movedim(1, -1), labels, weight, ignore_index=ignore_index, reduction=reduction
        )

    return run_loss


def run_one_hot(indices, depth, values, axis=-1):
    require(indices.min() >= 0 and indices.max() < depth, "a class index out of range")
    is_on = F.one_hot(indices.long(), int(depth)).movedim(-1, axis).bool()
    return sn.where(is_on, values[1], values[0])


def shuffle_with(shuffle):
    @with_channels_last
    def run_shuffle(x, blocksize, mode="DCR"):
        require(mode == "CRD", "blocks before channels")
        return shuffle(x, blocksize)

    return run_shuffle


def run_dropout(x, ratio=0.5, training=False, seed=0):
    require(not (training and ratio), "NumPy's random mask")
    return F.dropout(x, float(ratio), bool(training))


def run_selu(x, alpha=None, gamma=None):
    return F.selu(x) if alpha is None else gamma * F.elu(x, alpha)


OPERATORS = {
    "AffineGrid": run_affine_grid,
    "Attention": run_attention,
    "AveragePool": functools.partial(run_pool, kind="avg"),
    "BatchNormalization": run_batch_norm,
    "Conv": run_conv,
    "ConvTranspose": run_conv_transpose,
    "DepthToSpace": shuffle_with(F.pixel_shuffle),
    "Dropout": run_dropout,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": F.gelu,
    "GlobalAveragePool": with_channels_last(lambda x: F.adaptive_avg_pool2d(x, 1)),
    "GlobalMaxPool": with_channels_last(
        lambda x: getattr(F, f"adaptive_max_pool{x.ndim - 2}d")(x, 1)
    ),
    "GridSample": run_grid_sample,
    "GroupNormalization": run_group_norm,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: F.hardsigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": F.hardswish,
    "InstanceNormalization": run_instance_norm,
    "LayerNormalization": lambda x, weight, bias, axis=-1, epsilon=1e-5: F.layer_norm(
        x, x.shape[axis:], weight, bias, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: F.log_softmax(x, axis),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis),
    "MaxPool": functools.partial(run_pool, kind="max"),
    "Mish": F.mish,
    "NegativeLogLikelihoodLoss": classify_with(F.nll_loss),
    "OneHot": run_one_hot,
    "Pad": run_pad,
    "Relu": F.relu,
    "Resize": run_resize,
    "RMSNormalization": lambda x, weight, axis=-1, epsilon=1e-5: F.rms_norm(
        x, x.shape[axis:], weight, epsilon
    ),
    "Selu": run_selu,
    "Softmax": lambda x, axis=-1: F.softmax(x, axis),
    "SoftmaxCrossEntropyLoss": classify_with(F.cross_entropy),
    "Softplus": F.softplus,
    "SpaceToDepth": shuffle_with(F.pixel_unshuffle),
    "Swish": lambda x, alpha=1.0: F.silu(alpha * x) / alpha,
}
