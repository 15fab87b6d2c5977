"""Table lookups: embedding, and bilinear sampling of images."""

from scratchnet.autograd import Function
from scratchnet.backends import Array


class Embedding(Function):
    """weight [count, D] at `indices` [...], to [..., D]. Row `padding_index` gets no gradient."""

    saved_inputs = (0,)

    def __init__(self, padding_index: int | None = None) -> None:
        self.padding_index = padding_index

    def forward(self, indices: Array, weight: Array) -> Array:
        self.backend.check_indices(indices, len(weight))
        self.indices, self.row_count = indices, len(weight)
        return weight.take(indices, 0)

    def backward(self, grad: Array) -> tuple[None, Array]:
        rows = self.backend.reshape(grad, (-1, grad.shape[-1]))
        grad_weight = self.backend.scatter_add_rows(self.row_count, self.indices.ravel(), rows)
        if self.padding_index is not None:
            grad_weight[self.padding_index] = 0
        return None, grad_weight


class SampleBilinear(Function):
    """Sample x [N, H, W, C] at `columns` and `rows` [N, P], in pixels, with zeros outside."""

    def forward(self, x: Array, columns: Array, rows: Array) -> Array:
        self.x, self.positions = x, (columns, rows)
        return self.backend.sample_bilinear(x, columns, rows)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend, grad_x, position_grads = self.backend, None, (None, None)
        if self.needs_input_grad[0]:
            grad_x = backend.sample_bilinear_image_grad(grad, self.x.shape, *self.positions)
        if any(self.needs_input_grad[1:]):
            position_grads = backend.sample_bilinear_position_grads(grad, self.x, *self.positions)
        return grad_x, *position_grads
