"""The vector norms of `torch.linalg`."""

from scratchnet.tensor import Axes, Tensor
from scratchnet.tensor.arguments import normalize_dims


def vector_norm(x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Return the `ord`-norm over `dim`, by default over all axes."""
    return x.norm(ord, dim, keepdim)


def norm(
    input: Tensor, ord: float | str | None = None, dim: Axes = None, keepdim: bool = False
) -> Tensor:
    """Return the `ord`-norm along one axis, or the Frobenius norm over several."""
    if ord not in (None, "fro") and len(normalize_dims(dim, input.ndim)) > 1:
        raise ValueError(f"norm: the matrix norm ord={ord!r} is not supported; see vector_norm")
    return input.norm(ord, dim, keepdim)
