"""Matrix multiplication: matmul and the fully connected layer."""

from scratchnet.autograd import Function
from scratchnet.backends import Array
from scratchnet.backends.types import evaluate_gradient
from scratchnet.ops.elementwise import get_saved_factors


class MatMul(Function):
    """[..., M, K] @ [..., K, N]."""

    def forward(self, a: Array, b: Array) -> Array:
        self.a: Array = a if self.needs_input_grad[1] else None
        self.b: Array = b if self.needs_input_grad[0] else None
        self.saved_inputs = get_saved_factors(self.needs_input_grad)
        self.inner_size = a.shape[-1]
        return self.backend.matmul(a, b)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        matmul, (needs_a, needs_b) = self.backend.matmul, self.needs_input_grad
        grad_a = matmul(grad, self.b.swapaxes(-1, -2)) if needs_a else None
        return grad_a, matmul(self.a.swapaxes(-1, -2), grad) if needs_b else None

    def count_flops(self, output: Array) -> int:
        return int(2 * output.size * self.inner_size)


class Linear(Function):
    """x [N, in_features] @ weight [in_features, out_features] + bias [out_features]."""

    autocasts = is_lazy = True

    def __init__(self, has_tokens: bool = False) -> None:
        self.has_tokens = has_tokens  # the rows are those of an input with 3 or more axes

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if x.shape[1] != weight.shape[0]:
            raise ValueError(f"Linear: expected in_features={weight.shape[0]}, got {x.shape[1]}")
        check_bias(bias, weight)
        self.x, self.weight = x, weight
        linear = self.backend.token_linear if self.has_tokens else self.backend.linear
        return linear(x, weight, bias)

    def backward(self, grad: Array) -> tuple[Array, Array, Array]:
        grad = evaluate_gradient(grad)
        return *self.backend.linear_backward(grad, self.x, self.weight), grad

    def count_flops(self, output: Array) -> int:
        return int(2 * output.size * len(self.weight))


def check_bias(bias: Array | None, weight: Array) -> None:
    """Raise ValueError unless `bias` is None or has one value for each output of `weight`."""
    if bias is not None and bias.shape != weight.shape[-1:]:
        raise ValueError(f"expected bias.shape == {weight.shape[-1:]}, got {bias.shape}")
