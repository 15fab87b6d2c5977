"""ONNX's operators on tensors, in scratchnet. Inputs are positional, and attributes keywords."""

import functools
import math
import operator

import scratchnet as sn
from tests.conformance.onnx_nodes.variants import require


def reduce_with(method, **options):
    def reduce(x, axes=None, keepdims=1, noop_with_empty_axes=0):
        axes = [] if axes is None else axes.tolist()
        require(axes or not noop_with_empty_axes, "a reduction over no axes")
        require(x.numel() or method in ("sum", "prod"), "an extremum of no values")
        return getattr(x, method)(dim=axes or [*range(x.ndim)], keepdim=bool(keepdims), **options)

    return reduce


def find_index_with(method):
    def find_index(x, axis=0, keepdims=1, select_last_index=0):
        if select_last_index:
            return x.shape[axis] - 1 - find_index(x.flip(axis), axis, keepdims)
        return getattr(x, method)(axis, bool(keepdims))

    return find_index


def wrap_indices(indices, size):
    return sn.where(indices < 0, indices + size, indices)


def run_cumsum(x, axis, exclusive=0, reverse=0):
    if reverse:
        return run_cumsum(x.flip(int(axis)), axis, exclusive).flip(int(axis))
    return x.cumsum(int(axis)) - x * exclusive


def run_gemm(a, b, c=0, alpha=1, beta=1, transA=0, transB=0):
    return alpha * ((a.transpose(-1, -2) if transA else a) @ (b.T if transB else b)) + beta * c


def run_reshape(x, shape, allowzero=0):
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape.tolist())])


def run_scatter(x, indices, updates, axis=0, reduction="none"):
    require(reduction in ("none", "add"), "a scatter with a reduction other than a sum")
    scatter = x.scatter if reduction == "none" else x.scatter_add
    return scatter(axis, wrap_indices(indices, x.shape[axis]), updates)


def run_slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        index[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def run_split(x, sizes=None, axis=0, *, num_outputs):
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)


def run_unsqueeze(x, axes):
    return functools.reduce(
        sn.unsqueeze, sorted(a % (x.ndim + len(axes)) for a in axes.tolist()), x
    )


ELEMENTWISE = """Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg Reciprocal
    Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"""

OPERATORS = {name: operator.methodcaller(name.lower()) for name in ELEMENTWISE.split()} | {
    "Add": operator.add,
    "And": operator.and_,
    "ArgMax": find_index_with("argmax"),
    "ArgMin": find_index_with("argmin"),
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "CastLike": lambda x, like: x.type_as(like),
    "Clip": lambda x, low=None, high=None: x if low is high is None else x.clamp(low, high),
    "Concat": lambda *parts, axis: sn.cat(parts, axis),
    "CumSum": run_cumsum,
    "Div": lambda a, b: sn.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Einsum": lambda *operands, equation: sn.einsum(equation, *operands),
    "Equal": operator.eq,
    "Expand": lambda x, shape: sn.broadcast_tensors(x, sn.zeros(shape.tolist()))[0],
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: x[(*[slice(None)] * axis, indices)],
    "GatherElements": lambda x, i, axis=0: x.gather(axis, wrap_indices(i, x.shape[axis])),
    "Gemm": run_gemm,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Identity": sn.clone,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        x.isinf() & sn.where(x > 0, bool(detect_positive), bool(detect_negative))
    ),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "MatMul": operator.matmul,
    "Max": lambda *inputs: functools.reduce(sn.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(sn.minimum, inputs),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Mul": operator.mul,
    "Not": operator.invert,
    "Or": operator.or_,
    "Pow": lambda x, exponent: (x**exponent).type_as(x),
    "Range": lambda *bounds: sn.arange(*(x.item() for x in bounds), dtype=bounds[0].dtype),
    "ReduceL1": reduce_with("norm", p=1),
    "ReduceL2": reduce_with("norm", p=2),
    "ReduceLogSumExp": reduce_with("logsumexp"),
    "ReduceMax": reduce_with("amax"),
    "ReduceMean": reduce_with("mean"),
    "ReduceMin": reduce_with("amin"),
    "ReduceProd": reduce_with("prod"),
    "ReduceSum": reduce_with("sum"),
    "Reshape": run_reshape,
    "ScatterElements": run_scatter,
    "Slice": run_slice,
    "Split": run_split,
    "Squeeze": lambda x, axes: x.squeeze(axes.tolist()),
    "Sub": operator.sub,
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "TopK": lambda x, k, axis=-1, largest=1, sorted=1: x.topk(int(k), axis, bool(largest)),
    "Transpose": lambda x, perm=None: x.T if perm is None else x.permute(perm),
    "Trilu": lambda x, k=0, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
    "Unsqueeze": run_unsqueeze,
    "Where": sn.where,
    "Xor": operator.xor,
}
