"""An exponential moving average (EMA) of a model's weights."""

import copy

import numpy as np

from scratchnet.errors import reject_attributes
from scratchnet.nn import Module
from scratchnet.tensor import Tensor


@reject_attributes(keep="decay")
class WeightAverage:
    """An exponential moving average (EMA) of the parameters and buffers of `source`.

    `model` is the averaged copy, in eval mode. Each update keeps the fraction `decay` of it, and
    less in the first updates, so that the random initialization is soon forgotten.
    """

    def __init__(self, source: Module, decay: float = 0.99) -> None:
        self.source, self.model, self.decay = source, copy.deepcopy(source).eval(), decay
        self._tensors = list(self.model.named_tensors().values())
        self.updates = Tensor(np.float32(0), backend=source.backend)

    def update(self) -> None:
        """Move the float tensors of `model` toward those of `source`."""
        latest = self.source.named_persistent_tensors()
        # By tensor, since one that layers share has several paths.
        tensors = self.model.named_persistent_tensors()
        paths = {tensor: path for path, tensor in tensors.items() if tensor.dtype.kind == "f"}
        averages, values = [t.data for t in paths], [latest[path].data for path in paths.values()]
        self.updates.backend.update_averages(averages, values, self.updates.data, self.decay)
        self.increment_versions()

    def increment_versions(self) -> None:
        """Record that an update has changed the tensors of `model` in place."""
        for tensor in self._tensors:
            tensor.increment_version()

    def named_tensors(self) -> dict[str, Tensor]:
        """Return the state for a checkpoint: the update count and the tensors of `model`."""
        return {"updates": self.updates, **self.model.named_persistent_tensors()}
