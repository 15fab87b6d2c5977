"""The table of `Tensor`'s operators and methods, each a function of another module."""

from collections.abc import Callable

import numpy as np

from scratchnet.tensor import (
    activation,
    conversion,
    creation,
    indexing,
    inplace,
    pointwise,
    products,
    reductions,
    sampling,
    shape,
    sorting,
    statistics,
)
from scratchnet.tensor.core import Operand, Tensor

type Operator = Callable[[Tensor, Operand], Tensor]


def _create_operators(function: Callable[..., Tensor]) -> tuple[Operator, Operator, Operator]:
    """Return the methods for `tensor + other`, `other + tensor` and `tensor += other`."""

    def apply_reflected(tensor: Tensor, other: Operand) -> Tensor:
        return function(other, tensor)

    return function, apply_reflected, inplace.create_operator(function)


class TensorMethods:
    """To a type checker, the base class of `Tensor`. At run time, its members are copied there."""

    __add__, __radd__, __iadd__ = _create_operators(pointwise.add)
    __sub__, __rsub__, __isub__ = _create_operators(pointwise.sub)
    __mul__, __rmul__, __imul__ = _create_operators(pointwise.mul)
    __truediv__, __rtruediv__, __itruediv__ = _create_operators(pointwise.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _create_operators(pointwise.floor_divide)
    __mod__, __rmod__, __imod__ = _create_operators(pointwise.remainder)
    __pow__, __rpow__, __ipow__ = _create_operators(pointwise.pow)
    __matmul__, __rmatmul__, __imatmul__ = _create_operators(products.matmul)
    __and__, __rand__, __iand__ = _create_operators(pointwise.bitwise_and)
    __or__, __ror__, __ior__ = _create_operators(pointwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _create_operators(pointwise.bitwise_xor)
    __eq__ = pointwise.eq  # type: ignore[assignment]
    __ne__ = pointwise.ne  # type: ignore[assignment]
    __lt__ = pointwise.lt
    __le__ = pointwise.le
    __gt__ = pointwise.gt
    __ge__ = pointwise.ge
    __neg__ = pointwise.neg
    __pos__ = pointwise.positive
    __abs__ = pointwise.abs
    __invert__ = pointwise.bitwise_not
    __getitem__ = indexing.get_item
    __setitem__ = inplace.set_item
    __contains__ = pointwise.contains
    __iter__ = shape.iterate_rows
    __hash__ = object.__hash__

    broadcast_to = shape.broadcast_to
    chunk = shape.chunk
    clone = shape.clone
    contiguous = shape.contiguous
    diff = shape.diff
    expand = shape.expand
    expand_as = shape.expand_as
    flatten = shape.flatten
    flip = shape.flip
    is_contiguous = shape.is_contiguous
    movedim = shape.movedim
    narrow = shape.narrow
    numel = shape.numel
    permute = shape.permute
    repeat = shape.repeat
    reshape = shape.reshape
    reshape_as = shape.reshape_as
    roll = shape.roll
    rot90 = shape.rot90
    select = shape.select
    size = shape.size
    split = shape.split
    squeeze = shape.squeeze
    swapaxes = shape.swapaxes
    t = shape.t
    tile = shape.tile
    transpose = shape.transpose
    unbind = shape.unbind
    unflatten = shape.unflatten
    unsqueeze = shape.unsqueeze
    dim = ndimension = shape.get_ndim
    view = shape.reshape
    view_as = shape.reshape_as

    astype = conversion.astype
    cpu = conversion.cpu
    cuda = conversion.cuda
    element_size = conversion.element_size
    is_floating_point = conversion.is_floating_point
    to = conversion.to
    type_as = conversion.type_as
    type = conversion.astype
    bool = conversion.create_cast_method(np.bool)
    byte = conversion.create_cast_method(np.uint8)
    int = conversion.create_cast_method(np.int32)
    long = conversion.create_cast_method(np.int64)
    half = conversion.create_cast_method(np.float16)
    float = conversion.create_cast_method(np.float32)
    double = conversion.create_cast_method(np.float64)

    bincount = indexing.bincount
    diag = indexing.diag
    diagonal = indexing.diagonal
    gather = indexing.gather
    index_add = indexing.index_add
    index_select = indexing.index_select
    masked_fill = indexing.masked_fill
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    repeat_interleave = indexing.repeat_interleave
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    take_along_dim = indexing.take_along_dim
    trace = indexing.trace
    tril = indexing.tril
    triu = indexing.triu
    unfold = indexing.unfold
    unique = indexing.unique
    where = indexing.keep_where

    abs = pointwise.abs
    acos = pointwise.acos
    add = pointwise.add
    addcdiv = pointwise.addcdiv
    addcmul = pointwise.addcmul
    allclose = pointwise.allclose
    asin = pointwise.asin
    atan = pointwise.atan
    atan2 = pointwise.atan2
    bitwise_and = pointwise.bitwise_and
    bitwise_not = pointwise.bitwise_not
    bitwise_or = pointwise.bitwise_or
    bitwise_xor = pointwise.bitwise_xor
    ceil = pointwise.ceil
    clamp = pointwise.clamp
    clamp_max = pointwise.clamp_max
    clamp_min = pointwise.clamp_min
    clip = pointwise.clip
    cos = pointwise.cos
    cosh = pointwise.cosh
    div = pointwise.div
    eq = pointwise.eq
    equal = pointwise.equal
    erf = pointwise.erf
    exp = pointwise.exp
    expm1 = pointwise.expm1
    floor = pointwise.floor
    floor_divide = pointwise.floor_divide
    fmod = pointwise.fmod
    ge = pointwise.ge
    gt = pointwise.gt
    isclose = pointwise.isclose
    isfinite = pointwise.isfinite
    isinf = pointwise.isinf
    isnan = pointwise.isnan
    le = pointwise.le
    lerp = pointwise.lerp
    log = pointwise.log
    log10 = pointwise.log10
    log1p = pointwise.log1p
    log2 = pointwise.log2
    logical_and = pointwise.logical_and
    logical_not = pointwise.logical_not
    logical_or = pointwise.logical_or
    logical_xor = pointwise.logical_xor
    lt = pointwise.lt
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul = pointwise.mul
    nan_to_num = pointwise.nan_to_num
    ne = pointwise.ne
    neg = pointwise.neg
    pow = pointwise.pow
    reciprocal = pointwise.reciprocal
    remainder = pointwise.remainder
    round = pointwise.round
    rsqrt = pointwise.rsqrt
    sign = pointwise.sign
    sin = pointwise.sin
    sinh = pointwise.sinh
    sqrt = pointwise.sqrt
    square = pointwise.square
    sub = pointwise.sub
    tan = pointwise.tan
    trunc = pointwise.trunc

    log_softmax = activation.log_softmax
    relu = activation.relu
    sigmoid = activation.sigmoid
    softmax = activation.softmax
    tanh = activation.tanh

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    count_nonzero = reductions.count_nonzero
    cumsum = reductions.cumsum
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    prod = reductions.prod
    sum = reductions.sum

    logsumexp = statistics.logsumexp
    norm = statistics.norm
    std = statistics.std
    var = statistics.var

    argsort = sorting.argsort
    median = sorting.median
    sort = sorting.sort
    topk = sorting.topk

    bmm = products.bmm
    dot = products.dot
    matmul = products.matmul
    mm = products.mm
    outer = products.outer

    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros
    new_empty = creation.new_zeros
    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial

    abs_ = inplace.create_method(pointwise.abs)
    add_ = inplace.create_method(pointwise.add)
    addcdiv_ = inplace.create_method(pointwise.addcdiv)
    addcmul_ = inplace.create_method(pointwise.addcmul)
    ceil_ = inplace.create_method(pointwise.ceil)
    clamp_ = inplace.create_method(pointwise.clamp)
    clamp_max_ = inplace.create_method(pointwise.clamp_max)
    clamp_min_ = inplace.create_method(pointwise.clamp_min)
    clip_ = inplace.create_method(pointwise.clip)
    div_ = inplace.create_method(pointwise.div)
    exp_ = inplace.create_method(pointwise.exp)
    floor_ = inplace.create_method(pointwise.floor)
    index_add_ = inplace.create_method(indexing.index_add)
    lerp_ = inplace.create_method(pointwise.lerp)
    log_ = inplace.create_method(pointwise.log)
    masked_fill_ = inplace.create_method(indexing.masked_fill)
    mul_ = inplace.create_method(pointwise.mul)
    nan_to_num_ = inplace.create_method(pointwise.nan_to_num)
    neg_ = inplace.create_method(pointwise.neg)
    pow_ = inplace.create_method(pointwise.pow)
    reciprocal_ = inplace.create_method(pointwise.reciprocal)
    relu_ = inplace.create_method(activation.relu)
    remainder_ = inplace.create_method(pointwise.remainder)
    round_ = inplace.create_method(pointwise.round)
    rsqrt_ = inplace.create_method(pointwise.rsqrt)
    scatter_ = inplace.create_method(indexing.scatter)
    scatter_add_ = inplace.create_method(indexing.scatter_add)
    sigmoid_ = inplace.create_method(activation.sigmoid)
    sign_ = inplace.create_method(pointwise.sign)
    sqrt_ = inplace.create_method(pointwise.sqrt)
    sub_ = inplace.create_method(pointwise.sub)
    tanh_ = inplace.create_method(activation.tanh)
    trunc_ = inplace.create_method(pointwise.trunc)
    tril_ = inplace.create_method(indexing.tril)
    triu_ = inplace.create_method(indexing.triu)
    bernoulli_ = inplace.bernoulli_
    copy_ = inplace.copy_
    detach_ = inplace.detach_
    fill_ = inplace.fill_
    normal_ = inplace.normal_
    uniform_ = inplace.uniform_
    zero_ = inplace.zero_
    squeeze_ = inplace.create_reshape_method(shape.squeeze)
    unsqueeze_ = inplace.create_reshape_method(shape.unsqueeze)


for _name, _member in vars(TensorMethods).items():
    if callable(_member):
        setattr(Tensor, _name, _member)
