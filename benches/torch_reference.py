"""Our networks converted to PyTorch with the same weights, written as a careful user would."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchvision
from torch.nn import functional

from scratchnet import Tensor, nn
from scratchnet.models import Backbone
from scratchnet.models.backbone import Normalize
from scratchnet.models.detector import BOX_FIELD_COUNT, NMS_IOU_THRESHOLD, Head
from scratchnet.models.inception import Branches
from scratchnet.models.resnet import Block

MIN_EIGENVALUE = 1e-10  # the square root's derivative is infinite at 0


class Composed(torch.nn.Module):
    """`function` is called with `parts`, and then with the inputs."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: torch.nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*self.parts, *inputs)


class Constant(torch.nn.Module):
    """An array that moves to a device with its network."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(array, dtype=torch.float32))


class TorchDetector(torch.nn.Module):
    """A detector: its heads' predictions, joined."""

    def __init__(self, network: nn.Wiring, layers: list[torch.nn.Module]) -> None:
        super().__init__()
        self.layers, self.sources = torch.nn.ModuleList(layers), network.sources
        self.last_consumer = {
            s: index for index, sources in enumerate(self.sources) for s in sources
        }

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs = {-1: x}
        for index, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            outputs[index] = layer(
                *(outputs.pop(s) if self.last_consumer[s] == index else outputs[s] for s in sources)
            )
        return torch.cat([*outputs.values()], 1)


class GramSqrt(torch.autograd.Function):
    """The square root of XᵀX through the Gram matrix XXᵀ, for no more rows than channels.

    It is scratchnet's algorithm, and the fastest that we found in PyTorch.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        values, u = torch.linalg.eigh(x @ x.mT)
        is_nonzero = (values > torch.finfo(x.dtype).eps * values[:, -1:])[..., None]
        s = values.clamp(min=MIN_EIGENVALUE).sqrt()[..., None]
        v = (u.mT @ x).mul_(is_nonzero / s)
        ctx.save_for_backward(u * is_nonzero.mT, s, v)
        return v.mT @ (s * v)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        u, s, v = ctx.saved_tensors
        projected = v @ (grad + grad.mT)
        return u @ (projected - (projected @ v.mT).mul_(s.mT / (s + s.mT)) @ v)


def convert_to_torch(layer: nn.Module | None, tuned: bool = False) -> torch.nn.Module:
    """Return the PyTorch equivalent of `layer`, which takes [N, C, H, W].

    With `tuned`, batch norms in `eval` are folded, and covariance pooling uses `GramSqrt`.
    """
    network = _convert_with_frozen_flag(layer, tuned).train(layer is None or layer.training)
    for module in network.modules():
        if module.__dict__.get("frozen"):
            module.eval().requires_grad_(False)
    return network


def _convert_with_frozen_flag(layer: nn.Module | None, tuned: bool) -> torch.nn.Module:
    module = _convert_module(layer, tuned)
    module.frozen = layer is not None and layer.frozen
    return module


def _convert_module(layer: nn.Module | None, tuned: bool) -> torch.nn.Module:
    def compose(function: Callable[..., torch.Tensor], *parts: Any) -> Composed:
        return Composed(function, *(_convert_with_frozen_flag(part, tuned) for part in parts))

    def chain(*parts: Any) -> torch.nn.Sequential:
        return torch.nn.Sequential(*(_convert_with_frozen_flag(part, tuned) for part in parts))

    match layer:
        case None:
            return torch.nn.Identity()
        case nn.Sequential():
            return chain(*layer.layers)
        case Backbone():
            return chain(*layer.list_layers())
        case nn.Wiring():
            return TorchDetector(layer, [*chain(*layer.layers)])
        case Branches():
            return compose(lambda *xs: torch.cat([f(xs[-1]) for f in xs[:-1]], 1), *layer.branches)
        case nn.ConvNorm():
            return _convert_conv_norm(layer, tuned)
        case nn.ResidualBlock():
            pools = {"max": torch.nn.MaxPool2d(2), "average": torch.nn.AvgPool2d(2)}
            block = compose(
                lambda first, second, shortcut, x: second(first(x), shortcut(x)),
                layer.first, layer.second, layer.shortcut,
            )  # fmt: skip
            return torch.nn.Sequential(block, pools[layer.pool]) if layer.pool else block
        case Block():
            parts = nn.Sequential(*layer.branch[:-1]), layer.branch[-1], layer.shortcut
            if layer.gate:
                return compose(lambda a, b, s, gate, x: gate(b(a(x)), s(x)), *parts, layer.gate)
            return compose(lambda a, b, shortcut, x: b(a(x), shortcut(x)), *parts)
        case nn.CBAM():
            return compose(_apply_cbam, layer.fc1, layer.fc2, layer.spatial)
        case nn.SqueezeExcite():
            return compose(_apply_squeeze_excite, layer.fc1, layer.fc2)
        case Head():
            row = BOX_FIELD_COUNT + layer.classes
            return compose(lambda f, x: _to_nhwc(f(x)).reshape(len(x), -1, row), layer.convolution)
        case nn.CovariancePool():
            return Composed(functools.partial(_pool_covariance, tuned, layer.iterations))
        case _:
            return _convert_leaf(layer)


def _convert_leaf(layer: nn.Module) -> torch.nn.Module:
    match layer:
        case nn.Conv2d():
            geometry = layer.stride, layer.padding, layer.dilation, layer.groups
            return _create_conv(layer.weight, layer.bias, *geometry)
        case nn.Linear():
            linear = torch.nn.Linear(*layer.weight.shape)
            return _set_tensors(linear, weight=layer.weight.numpy().T, bias=layer.bias.numpy())
        case nn.BatchNorm():
            return _set_tensors(
                torch.nn.BatchNorm2d(len(layer.weight), layer.eps),
                weight=layer.weight.numpy(), bias=layer.bias.numpy(),
                running_mean=layer.running_mean.numpy(), running_var=layer.running_var.numpy(),
            )  # fmt: skip
        case nn.MaxPool2d() | nn.AvgPool2d():
            geometry = layer.kernel_size, layer.stride, layer.padding
            return getattr(torch.nn, type(layer).__name__)(*geometry)
        case nn.Sigmoid() | nn.Tanh() | nn.SiLU():
            return getattr(torch.nn, type(layer).__name__)()
        case nn.ReLU():
            return (
                torch.nn.LeakyReLU(layer.negative_slope)
                if layer.negative_slope
                else torch.nn.ReLU()
            )
        case nn.Dropout():
            return torch.nn.Dropout(layer.p)
        case nn.Upsample():
            return torch.nn.Upsample(scale_factor=layer.scale_factor)
        case nn.GlobalAvgPool():
            return Composed(lambda x: x.mean((2, 3)))
        case nn.Flatten():
            return Composed(lambda x: _to_nhwc(x).flatten(1))
        case nn.Sum():
            return Composed(torch.add)
        case nn.Join():
            return Composed(lambda *maps: torch.cat(maps, 1))
        case Normalize():
            mean, deviation = (Constant(t.numpy()[:, None, None]) for t in (layer.mean, layer.std))
            return Composed(lambda a, b, x: (x - a.value) / b.value, mean, deviation)
        case nn.Standardize():
            return Composed(functools.partial(_standardize, layer.floor, layer.focus, layer.limit))
    raise ValueError(f"{type(layer).__name__} has no PyTorch equivalent")


def _set_tensors(module: torch.nn.Module, **arrays: np.ndarray) -> torch.nn.Module:
    for name, array in arrays.items():
        getattr(module, name).data = torch.tensor(np.ascontiguousarray(array))
    return module


def _create_conv(weight: Tensor, bias: Tensor | None, *geometry: Any) -> torch.nn.Module:
    *size, inputs, outputs = weight.shape
    layer = torch.nn.Conv2d(inputs * geometry[-1], outputs, size, *geometry, bias=bias is not None)
    _set_tensors(layer, weight=weight.numpy().transpose(3, 2, 0, 1))
    return layer if bias is None else _set_tensors(layer, bias=bias.numpy())


def _convert_conv_norm(layer: nn.ConvNorm, tuned: bool) -> torch.nn.Module:
    window, slope = layer.window, layer.negative_slope
    geometry = window.stride, window.padding, window.dilation, window.groups
    parts = _create_conv(layer.weight, None, *geometry), _convert_leaf(layer.norm)
    if tuned and not layer.training:
        parts = (torch.nn.utils.fuse_conv_bn_eval(*(part.eval() for part in parts)),)

    def forward(normed: torch.nn.Module, x: torch.Tensor, residual: Any = None) -> torch.Tensor:
        y = normed(x) if residual is None else normed(x).add_(residual)
        return y if slope == 1 else functional.leaky_relu_(y, slope) if slope else y.relu_()

    return Composed(forward, torch.nn.Sequential(*parts))


def _to_nhwc(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1)


def _apply_squeeze_excite(reduce: Any, expand: Any, x: Any, residual: Any) -> torch.Tensor:
    scales = expand(reduce(x.mean((2, 3))).relu()).sigmoid()
    return (x * scales[..., None, None]).add_(residual).relu_()


def _apply_cbam(reduce: Any, expand: Any, spatial: Any, x: Any, residual: Any) -> torch.Tensor:
    logits = expand(reduce(torch.stack([x.mean((2, 3)), x.amax((2, 3))])).relu()).sum(0)
    x = x * logits.sigmoid()[..., None, None]
    return (x * spatial(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()).add_(residual).relu_()


def _standardize(floor: float, focus: float | None, limit: float | None, x: Any) -> torch.Tensor:
    rows, columns = ((torch.arange(n, device=x.device) + 0.5) / n - 0.5 for n in x.shape[2:])
    weights = torch.exp(-(rows[:, None] ** 2 + columns**2) / (2 * (focus or math.inf) ** 2))
    weights = weights / (weights.sum() * x.shape[1])
    x = x - (x * weights).sum((1, 2, 3), keepdim=True)
    x = x * ((x * x * weights).sum((1, 2, 3), keepdim=True) + floor**2).rsqrt()
    return (x / limit).tanh() * limit if limit else x


def _compute_newton_schulz_sqrt(rows: torch.Tensor, iterations: int) -> torch.Tensor:
    trace = rows.square().sum((1, 2), keepdim=True)
    identity = torch.eye(rows.shape[2], device=rows.device)
    root, inverse = rows.mT @ rows / trace, None
    for remaining in reversed(range(iterations)):
        step = 1.5 * identity - 0.5 * (root if inverse is None else inverse @ root)
        root = root @ step
        if remaining:
            inverse = step if inverse is None else step @ inverse
    return root * trace.sqrt()


def _pool_covariance(tuned: bool, iterations: int | None, x: torch.Tensor) -> torch.Tensor:
    """Apply MPN-COV pooling. Untuned, autograd differentiates through `eigh`, as is usual."""
    with torch.autocast(x.device.type, enabled=False):
        rows = _to_nhwc(x).flatten(1, 2).float()
        rows = (rows - rows.mean(1, keepdim=True)) * rows.shape[1] ** -0.5
        if iterations:
            root = _compute_newton_schulz_sqrt(rows, iterations)
        elif tuned and rows.shape[1] <= rows.shape[2]:
            root = GramSqrt.apply(rows)
        else:
            values, vectors = torch.linalg.eigh(rows.mT @ rows)
            root = (vectors * values.clamp(min=MIN_EIGENVALUE).sqrt()[:, None]) @ vectors.mT
        row_indices, column_indices = torch.triu_indices(*root.shape[1:], device=x.device)
        return root.flatten(1).index_select(1, row_indices * root.shape[1] + column_indices)


def decode_and_suppress(
    raw: torch.Tensor, priors: torch.Tensor, score_threshold: float
) -> torch.Tensor:
    """Decode one image's raw predictions and apply NMS. Return [boxes, 6]."""
    candidates = (raw[0, :, 4].sigmoid() >= score_threshold).nonzero()[:, 0]
    raw, priors = raw[0, candidates].float(), priors[candidates]
    probabilities = raw.sigmoid()
    centers = priors[:, :2] + (probabilities[:, :2] - 0.5) * priors[:, 4:5]
    half_sizes = priors[:, 2:4] / 2 * raw[:, 2:4].exp()
    best, labels = probabilities[:, 5:].max(1)
    rows = torch.column_stack(
        [centers - half_sizes, centers + half_sizes, best * probabilities[:, 4], labels]
    )
    rows = rows[rows[:, 4] >= score_threshold]
    return rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], NMS_IOU_THRESHOLD)]
