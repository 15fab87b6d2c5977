"""Functions of feature vectors: linear, embedding, one-hot, dropout and cosine similarity."""

import numpy as np

from scratchnet.backends import Array
from scratchnet.ops.elementwise import Dropout
from scratchnet.ops.linear import Linear
from scratchnet.ops.sampling import Embedding
from scratchnet.random import get_rng_state
from scratchnet.tensor import Axes, Tensor, apply, promote_to_float, widen_to_float32
from scratchnet.tensor.conversion import cast_if_needed

__all__ = [
    "cosine_similarity", "dropout", "dropout1d", "dropout2d", "embedding", "linear", "normalize",
    "one_hot", "pairwise_distance",
]  # fmt: skip


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return input [..., in_features] @ weight [in_features, out_features] + bias."""
    y = apply(Linear(has_tokens=input.ndim > 2), input.reshape(-1, input.shape[-1]), weight, bias)
    return y.reshape(*input.shape[:-1], weight.shape[1])


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Return the rows [..., D] of `weight` [count, D] at the integers `input` [...].

    Row `padding_idx` gets no gradient. An index out of range raises IndexError on the CPU, and
    wraps around on a GPU, which a check would synchronize.
    """
    if input.dtype.kind not in "iu" or weight.ndim != 2:
        raise ValueError(
            "embedding: expected integer input and weight [count, D], "
            f"got {input.dtype} and {weight.shape}"
        )
    return apply(Embedding(resolve_padding_index(padding_idx, len(weight))), input, weight)


def resolve_padding_index(padding_idx: int | None, row_count: int) -> int | None:
    """Return `padding_idx` counted from the first row. Raise ValueError if there is no such row."""
    if padding_idx is not None and not -row_count <= padding_idx < row_count:
        raise ValueError(f"{padding_idx=} is outside a table of {row_count} rows")
    return None if padding_idx is None else padding_idx % row_count


def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Encode the class indices `input` [...] as int64 [..., num_classes].

    The default `num_classes` is the largest index plus 1, which is read on the host. An index out
    of range raises IndexError on the CPU, and gives zeros on a GPU.
    """
    if input.dtype.kind not in "iu":
        raise ValueError(f"one_hot: expected integer input, got {input.dtype}")
    backend = input.backend
    num_classes = int(input.numpy().max()) + 1 if num_classes == -1 else num_classes
    backend.check_indices(input.data, num_classes)
    classes = Tensor(backend.xp.arange(num_classes), backend=backend)
    is_selected: Tensor = input[..., None] == classes
    return is_selected.astype(np.int64)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each element with probability `p`, and divide the others by 1 − p.

    It draws from the generator that `manual_seed` seeds. `inplace` leaves `input` unchanged.
    """
    return apply_dropout(input, p, training)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Apply `dropout` to whole channels of each signal in [N, L, C]."""
    return apply_dropout(input, p, training, shared_axis_count=1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Apply `dropout` to whole channels of each image in [N, H, W, C]."""
    return apply_dropout(input, p, training, shared_axis_count=2)


def apply_dropout(
    input: Tensor, p: float, training: bool, rng_state: Array = None, shared_axis_count: int = 0
) -> Tensor:
    """Apply dropout by `rng_state`, with one draw for all of `shared_axis_count` spatial axes."""
    check_probability(p)
    if shared_axis_count and input.ndim not in (2, ndim := shared_axis_count + 2):
        raise ValueError(f"expected {ndim} axes, with channels last, got shape {input.shape}")
    if not (training and p):
        return input
    x, backend = promote_to_float(input), input.backend
    if p == 1:
        return x * 0
    operation = Dropout(p, get_rng_state(backend) if rng_state is None else rng_state)
    if not shared_axis_count or x.ndim == 2:
        return apply(operation, x)
    return x * apply(operation, x.new_ones(len(x), *(1,) * shared_axis_count, x.shape[-1]))


def check_probability(p: float) -> None:
    """Raise ValueError unless `p` is a probability."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: expected 0 <= p <= 1, got {p}")


def normalize(input: Tensor, p: float = 2.0, dim: Axes = -1, eps: float = 1e-12) -> Tensor:
    """Divide `input` by its `p`-norm along `dim`, by default the channels, of at least `eps`."""
    x = widen_to_float32(input)  # float16 has no such eps
    y = x / x.norm(p, dim, keepdim=True).clamp(min=eps)
    return cast_if_needed(y, input.dtype) if input.dtype.kind == "f" else y


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = -1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`, by default the channels.

    The inputs broadcast. A norm below `eps` counts as `eps`.
    """
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    axis = np.lib.array_utils.normalize_axis_index(dim, len(shape)) - len(shape)
    # Each is normalized before it is broadcast, unless that would change its vectors.
    a, b = (
        x if x.ndim >= -axis and x.shape[axis] == shape[axis] else x.expand(shape) for x in (x1, x2)
    )
    return (normalize(a, 2, axis, eps) * normalize(b, 2, axis, eps)).sum(axis)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Return the `p`-norm of x1 − x2 + eps along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)
