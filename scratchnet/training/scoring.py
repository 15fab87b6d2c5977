"""Batched classifier inference with test-time zoom augmentation, and accuracy and loss."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from scratchnet import nn
from scratchnet.autograd import no_grad
from scratchnet.backends import Shape
from scratchnet.cuda_graph import GraphRunner
from scratchnet.schema import is_scratchnet_code
from scratchnet.tensor import Tensor

if TYPE_CHECKING:
    from scratchnet.data.cache import Pixels

# Folding pays for itself after this many images and pixels, or this many batches, of one shape.
MIN_FOLDED_IMAGES, MIN_FOLDED_PIXELS, MIN_FOLDED_BATCHES = 32, 2048 * 32 * 32, 16


class Classifier:
    """Computes class probabilities for uint8 images, in batches.

    On a GPU it keeps one graph between calls, which includes the conversion and the zooms, and
    which reads the model's current weights. Each call leaves the model in `eval`. Given enough
    images, it runs a copy from `nn.fold`, unless the model has a user's module or a hook.

    Args:
        model: Maps images [N, H, W, 3] in 0..1 to logits [N, K].
        batch_size: Images per forward pass, counting each zoom as an image.
        zooms: Magnifications about the center, over which the logits are averaged.
        is_constant: The model won't change, so one folded copy can serve all the calls.
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int = 256,
        zooms: Sequence[float] = (1,),
        *,
        is_constant: bool = False,
    ) -> None:
        self.model, self.zooms, self.is_constant = model, tuple(zooms), is_constant
        self._folded: nn.Module | None = None
        self._batch_counts = Counter[Shape]()
        self._images_per_batch = max(batch_size // len(zooms), 1)
        self._graph_runner = GraphRunner()
        self._buffer: Tensor | None = None

    def __call__(self, pixels: "Pixels") -> np.ndarray:
        """Return probabilities [N, K] for `pixels` [N, H, W, 3], on the host or on the device."""
        return self.submit(pixels)()

    @no_grad()
    def submit(self, pixels: "Pixels") -> Callable[[], np.ndarray]:
        """Queue the work for `pixels`, and return a function that waits for the probabilities."""
        backend, image_count, outputs = self.model.eval().backend, len(pixels), []
        if not self.is_constant:
            self._folded, self._batch_counts = None, Counter()
        size, owner = self._images_per_batch, None
        for start in range(0, image_count, size):
            batch = Tensor(pixels[start : start + size], backend=backend)
            if backend.is_accelerator:
                batch = self._copy_to_buffer(batch)
            network = self._select_network(batch, max((image_count - start) // size - 1, 0))
            if network is not owner:
                self._graph_runner.set_owners([owner := network])
            forward = functools.partial(self._forward, network, batch)
            outputs.append(self._graph_runner.run(backend, forward).data)
            backend.limit_queued_steps()
        self._folded = self._folded if self.is_constant else None  # which frees its weights
        joined, class_count = backend.flatten_arrays(outputs), outputs[0].shape[1]
        return lambda: backend.to_host(joined).reshape(-1, class_count)[:image_count]

    def _select_network(self, batch: Tensor, later_count: int) -> nn.Module:
        """Return the model or its folded copy, for `batch` and `later_count` more of its shape."""
        if batch.backend.supports_graphs and not self.is_constant:  # a copy needs a new graph
            return self.model
        self._batch_counts[batch.shape] += 1
        batch_count = self._batch_counts[batch.shape] + later_count
        image_count = batch_count * len(batch) * len(self.zooms)
        min_images = max(MIN_FOLDED_IMAGES, MIN_FOLDED_PIXELS / math.prod(batch.shape[1:3]))
        if image_count < min_images and batch_count < MIN_FOLDED_BATCHES:
            return self.model
        if self._folded is None:
            modules = self.model.modules()
            can_copy = all(is_scratchnet_code(type(x)) and not x.has_hooks for x in modules)
            self._folded = nn.fold(self.model) if can_copy else self.model
        return self._folded

    def _copy_to_buffer(self, batch: Tensor) -> Tensor:
        """Return the graph's input, starting with `batch`.

        A short last batch keeps earlier images after it, since another batch size would need its
        own autotuning and its own graph.
        """
        buffer = self._buffer
        if (
            buffer is None
            or len(batch) > len(buffer)
            or (batch.shape[1:], batch.backend) != (buffer.shape[1:], buffer.backend)
        ):
            self._buffer = Tensor(batch.data.copy(), backend=batch.backend)
            self._graph_runner.discard_graph()
            return self._buffer
        buffer.data[: len(batch)] = batch.data
        return buffer

    def _forward(self, network: nn.Module, batch: Tensor) -> Tensor:
        """Return the probabilities [N, K] that `network` gives the uint8 images `batch`."""
        backend = batch.backend
        logits = network(Tensor(backend.zoom_images(batch.data, self.zooms), backend=backend))
        if len(self.zooms) > 1:
            logits = logits.reshape(len(self.zooms), -1, logits.shape[1]).mean(0)
        return logits.softmax()


def classify(
    model: nn.Module, pixels: "Pixels", batch_size: int = 256, zooms: Sequence[float] = (1,)
) -> np.ndarray:
    """Return probabilities [N, K] for uint8 `pixels` [N, H, W, 3], and leave `model` in `eval`.

    See `Classifier`, which is faster over repeated calls, for the other arguments.
    """
    return Classifier(model, batch_size, zooms, is_constant=True)(pixels)


@dataclass(frozen=True)
class Score:
    """Top-1 accuracy in 0..1, and mean cross-entropy."""

    accuracy: float
    loss: float

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Score":
        """Score `probabilities` [N, K] against the class indices `labels` [N]."""
        likelihoods = np.maximum(probabilities[np.arange(len(labels)), labels], 1e-30)
        accuracy = (probabilities.argmax(1) == labels).mean()
        return cls(float(accuracy), float(-np.log(likelihoods).mean()))
