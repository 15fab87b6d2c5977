"""Batch norm folding (conv–BN fusion): faster, inference-only copies of networks."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import Backend
from scratchnet.backends.graph import Add, GraphCompiler, Input, Node
from scratchnet.backends.types import Array, ConvNormParams, InferenceFn, are_float32
from scratchnet.nn import lowering
from scratchnet.nn.attention import SqueezeExcite
from scratchnet.nn.container import INPUT, Sequential, Sum, Wiring
from scratchnet.nn.conv import Conv2d, ConvNorm, ResidualBlock
from scratchnet.nn.dense import Linear
from scratchnet.nn.module import Module
from scratchnet.nn.multihead_attention import MultiheadAttention
from scratchnet.nn.replay import Replayer
from scratchnet.nn.tracing import active_trace
from scratchnet.ops import conv
from scratchnet.schema import is_scratchnet_code
from scratchnet.tensor import Tensor, apply

_READ_ONLY_ERROR = "a folded network's parameters are read-only: update the original and fold again"


def fold[Network: Module](network: Network) -> Network:
    """Return a copy for inference, with batch norms folded and weights transformed in advance.

    The copy is in eval mode, stays on its device and has no gradients. Fold again after the
    weights have changed. On the CPU, its first call with each input shape compiles a plan, which
    later calls replay. A layer that has a hook is left unfolded.
    """
    modules = network.modules()
    # A block reads its layers' tensors and never calls them, so they can't be folded separately.
    blocks = [x for x in modules if isinstance(x, ResidualBlock)]
    block_layer_ids = {id(layer) for block in blocks for layer in block.list_conv_norms()}
    standalone = (x for x in modules if _is_plain(x, ConvNorm) and id(x) not in block_layer_ids)
    replacements: dict[int, Module] = {id(x): FoldedConvNorm(x) for x in standalone}
    replacements |= {id(x): FoldedBlock(x) for x in blocks if _is_plain(x, ResidualBlock)}
    folded = copy.deepcopy(network, replacements)
    for module in folded.modules():
        if hasattr(module, "fold_constants"):  # which merges a block's scales into its weights
            module.fold_constants()
    for original, wiring in zip(_list_wirings(network), _list_wirings(folded), strict=True):
        wiring.layers = _fuse_sums(original, list(wiring.layers))
    for module in folded.modules():
        if type(module) is Conv2d or type(module) is Linear:
            vars(module)["prepared"] = module.backend.prepare_weight(module.weight.data)
        elif type(module) is MultiheadAttention and module.in_proj_weight is not None:
            vars(module)["prepared"] = module.backend.prepare_weight(module.in_proj_weight.data)
        elif type(module) is SqueezeExcite:
            module.__class__ = FoldedSqueezeExcite
    if isinstance(folded.backend, GraphCompiler):
        _attach_replayers(folded)
    for parameter in folded.parameters():  # whose transformed copies would miss an update
        parameter.version.write_error = _READ_ONLY_ERROR
    return folded.freeze()


def _is_plain[T: Module](module: Module, cls: type[T]) -> TypeGuard[T]:
    """Return whether `module` is exactly a `cls`, with no hook on it or within it."""
    return type(module) is cls and not any(x.has_hooks for x in module.modules())


def _attach_replayers(module: Module) -> bool:
    """Give a replayer to each module in `module` that has convolutions. Return whether it does."""
    has_convs = [_attach_replayers(child) for child in module.children()]
    if any(has_convs) or isinstance(module, Conv2d | FoldedConvNorm | FoldedBlock):
        module._replayer = Replayer()
    return module._replayer is not None


def _list_wirings(network: Module) -> list[Wiring]:
    """Return each `Wiring` (a directed acyclic graph of layers) in `network`, in module order.

    A user's subclass is omitted: it may read any layer's output, so its layers can't be fused.
    """
    return [x for x in network.modules() if isinstance(x, Wiring) and is_scratchnet_code(type(x))]


def _fuse_sums(wiring: Wiring, folded_layers: list[Module]) -> tuple[Module, ...]:
    """Fuse each `ConvNorm` that feeds only a binary `Sum` into it, in the layer graph `wiring`.

    `folded_layers` are the folded copies of `wiring.layers`. Return them with those replacements.
    """
    use_counts = Counter(source for sources in wiring.sources for source in sources)
    for index, sources in enumerate(wiring.sources):
        if _is_plain(wiring.layers[index], Sum) and len(sources) == 2 and sources[0] != INPUT:
            layer = wiring.layers[branch := sources[0]]
            if (
                _is_plain(layer, ConvNorm)
                and use_counts[branch] == len(wiring.sources[branch]) == 1
            ):
                folded_layers[branch], folded_layers[index] = Sequential(), FoldedSum(layer)
    return tuple(folded_layers)


class FoldedConvNorm(Module):
    """The inference-only form of the `ConvNorm` `layer`."""

    def __init__(self, layer: ConvNorm) -> None:
        layer = copy.deepcopy(layer)  # plans read the weights later, when training may have resumed
        self.weight, self.params = layer.weight.detach(), _get_eval_params(layer)
        self.negative_slope = layer.negative_slope
        self.run = self._prepare(layer.backend)

    def _prepare(self, backend: Backend) -> InferenceFn:
        return backend.fold_conv_norm(self.params, self.negative_slope)

    def _lower(self, x: Node, residual: Node | None = None) -> Node:
        y = lowering.lower_conv_norm(x, self.params, residual)
        return lowering.activate(y, self.negative_slope)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        create_function = functools.partial(conv.FoldedConvNorm, self.params.window)
        inputs = x, self.weight, residual
        return _apply_folded(create_function, inputs, self.run, self._lower, [self.params])


class FoldedSum(FoldedConvNorm):
    """layer(x) + skip, in one pass unless the sum broadcasts."""

    def _prepare(self, backend: Backend) -> InferenceFn:
        return backend.fold_conv_norm_with_skip(self.params, self.negative_slope)

    def _lower(self, x: Node, residual: Node | None = None) -> Node:
        return super()._lower(x).apply(Add(), residual) if residual else super()._lower(x)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shape = len(x), *self.params.window.get_output_size(*x.shape[1:3]), self.weight.shape[3]
        if residual is None or residual.shape == shape:
            return super().forward(x, residual)
        return super().forward(x) + residual


class FoldedBlock(Module):
    """The inference-only form of the `ResidualBlock` `block`."""

    def __init__(self, block: ResidualBlock) -> None:
        block = copy.deepcopy(block)
        self.weight, self.pool = block.first.weight.detach(), block.pool
        self.layers = [*map(_get_eval_params, block.list_conv_norms())]
        self.run = block.backend.fold_residual_block(self.layers, block.pool)

    def forward(self, x: Tensor) -> Tensor:
        create_function = functools.partial(conv.FoldedBlock, self.layers)
        lower = functools.partial(lowering.lower_residual_block, layers=self.layers, pool=self.pool)
        return _apply_folded(create_function, (x, self.weight), self.run, lower, self.layers)


class FoldedSqueezeExcite(SqueezeExcite):
    """A `SqueezeExcite` that a trace records as a single step."""

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        trace, linears = active_trace.get(), (self.fc1, self.fc2)
        is_plain = (type(fc) is Linear and are_float32(fc.weight.data) for fc in linears)
        if not (trace and all(is_plain) and trace.can_lower((x, residual))):
            return super().forward(x, residual)
        layers = [(fc.weight.data, None if fc.bias is None else fc.bias.data) for fc in linears]
        lower = functools.partial(lowering.lower_squeeze_excite, layers)
        first_step, output = len(trace.steps), super().forward(x, residual)
        trace.replace_steps(first_step, (x, residual), output, lower)
        return output


def _apply_folded(
    create_function: Callable[[Callable[..., Array]], Function],
    inputs: Sequence[Tensor | None],
    run: Callable[..., Array],
    lower: lowering.Lowering,
    layers: Sequence[ConvNormParams],
) -> Tensor:
    """Apply `create_function(run)` to `inputs`, whose second is the weight of `layers[0]`.

    A trace that can record `lower` needs only the output's shape, so nothing is computed.
    """
    trace, operands = active_trace.get(), [x for x in (inputs[0], *inputs[2:]) if x is not None]
    can_lower = (lowering.can_lower_conv(layer.weight, layer.window) for layer in layers)
    if not (trace and all(can_lower) and trace.can_lower(operands)):
        return apply(create_function(run), *inputs)

    def create_zeros(*arrays: Array) -> Array:
        output = lower(*(Node(Input(), [], x.shape[1:]) for x in operands))
        return np.zeros((len(arrays[0]), *output.shape), np.float32)

    output = apply(create_function(create_zeros), *inputs)
    trace.replace_steps(len(trace.steps) - 1, operands, output, lower)
    return output


def _get_eval_params(layer: ConvNorm) -> ConvNormParams:
    """Return the back-end parameters of `layer`, with its norm in eval mode."""
    params = layer.get_backend_params()
    return params._replace(norm=params.norm._replace(training=False))
