"""Dynamic loss scaling, for training in mixed precision."""

from collections.abc import Sequence

import numpy as np

from scratchnet.backends import Array, Backend
from scratchnet.errors import reject_attributes
from scratchnet.nn.utils import check_clipping_was_scaled
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor


@stored_as(growth_tracker="calm")
@reject_attributes(patience="growth_interval", calm="growth_tracker")
class LossScale:
    """Dynamic loss scaling (PyTorch's `GradScaler`), which keeps float16 gradients from underflow.

    Call `loss.backward(scaling.scale)`, then `optimizer.step(scaling)`. A step that overflows is
    skipped and halves the scale; `growth_interval` consecutive finite steps double it. None of
    this synchronizes with the host. On a float32 back end the scale is 1, and nothing is checked.
    """

    def __init__(self, backend: Backend, growth_interval: int = 1000) -> None:
        self.scale = Tensor(np.float32(backend.initial_loss_scale or 1), backend=backend)
        self.growth_tracker = Tensor(np.float32(0), backend=backend)
        self.growth_interval = growth_interval

    def flatten_gradients(self, grads: Sequence[Array]) -> tuple[Array, Array | None]:
        """Update the scale, and return `grads` as one flat array with the inverse scale.

        The inverse scale is 0 for a step to skip, and None on a back end without loss scaling.
        """
        check_clipping_was_scaled(grads)
        backend = self.scale.backend
        if backend.initial_loss_scale is None:
            return backend.gather_gradients(grads), None
        return backend.flatten_scaled_gradients(
            grads, self.scale.data, self.growth_tracker.data, self.growth_interval
        )

    def named_tensors(self) -> dict[str, Tensor]:
        """Return the state for a checkpoint, which is empty on a back end without loss scaling."""
        is_scaled = self.scale.backend.initial_loss_scale is not None
        return {"scale": self.scale, "growth_tracker": self.growth_tracker} if is_scaled else {}
