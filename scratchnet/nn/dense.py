"""The layers of a fully connected (dense) head: linear, flattening, dropout and similarity."""

import math
from collections.abc import Sequence

from scratchnet.errors import reject_attributes
from scratchnet.nn import functional, init
from scratchnet.nn.functional.dense import apply_dropout, check_probability
from scratchnet.nn.module import Buffer, Module, Parameter
from scratchnet.schema import omit_defaults, stored_as
from scratchnet.tensor import Tensor

__all__ = [
    "CosineSimilarity", "Dropout", "Dropout1d", "Dropout2d", "Flatten", "Identity", "Linear",
    "Unflatten",
]  # fmt: skip


@stored_as("Identity")
class Identity(Module):
    """Return the input. It accepts any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.built_from = (), {}

    def forward(self, input: Tensor) -> Tensor:
        return input


@stored_as("Linear", in_features="inputs", out_features="outputs")
class Linear(Module):
    """x [..., in_features] @ weight + bias. `weight` is [in_features, out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.create_weight(in_features, out_features)
        self.bias = Parameter(init.create_constant((out_features,), 0)) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


@stored_as("Flatten")
@omit_defaults("start_dim", "end_dim")
class Flatten(Module):
    """Merge the axes from `start_dim` to `end_dim` in row-major order, so channels vary fastest."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        if (self.start_dim, self.end_dim) == (1, -1):
            return input.reshape(len(input), math.prod(input.shape[1:]))
        if input.ndim == 4 and self.start_dim in (2, -2) and self.end_dim == -1:
            raise ValueError(
                f"Flatten({self.start_dim}) of {input.shape} is ambiguous with channels last: "
                "Flatten(1, 2) merges height and width, and Flatten(2, 3) the last two axes"
            )
        return input.flatten(self.start_dim, self.end_dim)


@stored_as("Unflatten")
class Unflatten(Module):
    """Split the axis `dim` into `unflattened_size`, which for images is (H, W, C)."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


@stored_as("CosineSimilarity")
class CosineSimilarity(Module):
    """The cosine of the angle between two inputs' vectors along `dim`, by default the channels."""

    def __init__(self, dim: int = -1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return functional.cosine_similarity(x1, x2, self.dim, self.eps)


class _Dropout(Module):
    """Dropout with one draw for all of `shared_axis_count` spatial axes."""

    shared_axis_count = 0

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(p)
        self.p = p
        self.stream = Buffer(init.create_rng_state())

    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p, self.training, self.stream.data, self.shared_axis_count)


@stored_as("Dropout", p="rate")
@omit_defaults("inplace")
@reject_attributes(rate="p")
class Dropout(_Dropout):
    """In training, zero each element with probability `p`, and divide the others by 1 − p.

    The buffer `stream` holds the seed and counter of a counter-based random generator, so every
    device draws the same masks, and a resumed run continues the sequence. `inplace` is PyTorch's
    argument, and changes no result.
    """


@stored_as("Dropout1d")
class Dropout1d(_Dropout):
    """`Dropout` of whole channels of each signal in [N, L, C]."""

    shared_axis_count = 1


@stored_as("Dropout2d")
class Dropout2d(_Dropout):
    """`Dropout` of whole channels of each image in [N, H, W, C]."""

    shared_axis_count = 2
