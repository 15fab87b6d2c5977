"""The training step and the epoch loop, with their hyperparameters."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeGuard, get_args

import numpy as np

from scratchnet import nn, optim
from scratchnet.backends import Array, Backend
from scratchnet.cuda_graph import GraphRunner
from scratchnet.data.dataloader import DataLoader
from scratchnet.data.loader import CapturableBatches
from scratchnet.errors import InputError
from scratchnet.nn.state import load_tensors
from scratchnet.schema import get_member_names, is_scratchnet_code, rename_keys, stored_as
from scratchnet.serialization import get_stored_paths, get_stored_tensors
from scratchnet.tensor import Tensor

type OptimizerName = Literal["sgd", "nesterov", "adamw"]


@stored_as("Recipe", weight_decay="decay", ema_decay="average", steps_per_epoch="steps")
@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training.

    Attributes:
        epochs: The number of epochs, over which `schedule` runs.
        schedule: The learning-rate schedule.
        batch_size: Images per step.
        optimizer: SGD with momentum 0.9, the same with Nesterov momentum, or AdamW.
        weight_decay: The optimizer's weight decay.
        decay_all: Whether weight decay also applies to biases and batch norm weights.
        ema_decay: If set, the result is an exponential moving average (EMA) of the weights, with
            this decay per step.
        steps_per_epoch: By default, enough steps to see every image once.
    """

    epochs: int
    schedule: optim.Schedule
    batch_size: int = 128
    optimizer: OptimizerName = "nesterov"
    weight_decay: float = 5e-4
    decay_all: bool = False
    ema_decay: float | None = None
    steps_per_epoch: int | None = None

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 1:
            raise InputError(f"Can't train {self.epochs} epochs in batches of {self.batch_size}.")
        if self.optimizer not in (known := get_args(OptimizerName.__value__)):
            raise InputError(f"There is no optimizer {self.optimizer!r}; give {', '.join(known)}.")

    def with_batch_size(self, batch_size: int | None) -> "Recipe":
        """Return a copy with `batch_size`, unless that is None.

        A smaller batch lowers a `WarmCosine` schedule's peak learning rate, linearly for SGD and by
        the square root for AdamW, so that the gradient noise stays similar.
        """
        resized = self if batch_size is None else replace(self, batch_size=batch_size)
        if not isinstance(self.schedule, optim.WarmCosine):
            return resized
        ratio = min(resized.batch_size / self.batch_size, 1)
        peak = self.schedule.peak * (math.sqrt(ratio) if self.optimizer == "adamw" else ratio)
        return replace(resized, schedule=replace(self.schedule, peak=peak))

    def count_steps(self, image_count: int) -> int:
        """Return the number of steps in one epoch over `image_count` images."""
        return self.steps_per_epoch or math.ceil(image_count / self.batch_size)


class BatchSource(Protocol):
    """Training data. Its length is its number of images."""

    def __len__(self) -> int: ...

    def draw(self, steps: int, size: int, seed: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `steps` batches of `size` inputs and targets, which depend on `seed` alone."""
        ...


class _LoaderBatches:
    """A `DataLoader` of (inputs, targets) as a `BatchSource`, moved to `backend`."""

    def __init__(self, loader: DataLoader[Any], batch_size: int, backend: Backend) -> None:
        if loader.batch_size not in (batch_size, None) or not len(loader):
            raise ValueError(
                f"expected a DataLoader with the recipe's {batch_size=}, got {len(loader)} batches "
                f"of {loader.batch_size}"
            )
        self.loader, self.batch_size, self.backend = loader, batch_size, backend

    def __len__(self) -> int:
        return len(self.loader) * self.batch_size

    def draw(self, steps: int, size: int, seed: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `steps` batches, from as many passes over the loader as that takes."""
        rng = np.random.default_rng(seed)
        seeds = rng.integers(2**63, size=math.ceil(steps / len(self.loader))).tolist()
        batches = itertools.chain.from_iterable(map(self.loader.iterate_epoch, seeds))
        for inputs, targets in itertools.islice(batches, steps):
            yield inputs.to(self.backend), targets.to(self.backend)


class DivergenceError(InputError):
    """The loss or the weights became NaN or infinite."""


class _EpochGraph:
    """What a trainer keeps between epochs, so that one graph serves all of them.

    The step index, the summed loss and the learning rates are on the optimizer's device.
    """

    def __init__(
        self, batches: CapturableBatches, steps: int, batch_size: int, optimizer: optim.Optimizer
    ) -> None:
        self.key = batches, steps, batch_size, optimizer
        self.loader, self.runner = batches.create_loader(steps, batch_size), GraphRunner()
        self.optimizer, xp = optimizer, optimizer.backend.xp
        self.step_index = xp.empty(1, np.int32)
        self.total_loss = xp.empty((), optimizer.lr.dtype)
        self.lr_table = xp.empty(steps + 1, optimizer.lr.dtype)

    def start_epoch(self, lrs: Sequence[float]) -> None:
        """Reset the counters and upload each step's learning rate. The last one stays set."""
        self.step_index.fill(0)
        self.total_loss.fill(0)
        self.optimizer.backend.copy_from_host(self.lr_table, np.array([*lrs, lrs[-1]]))
        self.optimizer.set_lr(lrs[0])

    def advance_step(self, loss: Array) -> None:
        """Add `loss` to the total, and move to the next step's index and learning rate."""
        self.optimizer.backend.advance_step(
            self.step_index, loss, self.total_loss, self.lr_table, self.optimizer.lr
        )


def _is_capturable(batches: BatchSource) -> TypeGuard[CapturableBatches]:
    """Return whether `batches` can be loaded inside a CUDA graph: it doesn't override `draw`."""
    return getattr(batches.draw, "__func__", None) is CapturableBatches.draw


class Trainer:
    """Trains a model, and holds its optimizer, loss scaler and EMA.

    All its state is in `state_dict`, so a training that is stopped and loaded resumes bit for bit.

    Args:
        model: The network, already on the device that is to train it.
        recipe: The hyperparameters.
        loss_fn: Maps the model's output and the targets to a scalar loss.
        max_grad_norm: If given, each step clips the gradients to this total L2 norm.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        loss_fn: Callable[[Tensor, Tensor], Tensor] = nn.cross_entropy,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        self._max_grad_norm = max_grad_norm
        self.model, self.recipe, self.loss_fn = model, recipe, loss_fn
        decay: dict[str, Any] = {"weight_decay": recipe.weight_decay, "decay_all": recipe.decay_all}
        self.optimizer: optim.Optimizer
        if recipe.optimizer == "adamw":
            self.optimizer = optim.AdamW(model.parameters(), **decay)
        else:
            nesterov = recipe.optimizer == "nesterov"
            self.optimizer = optim.SGD(model.parameters(), 0, 0.9, nesterov=nesterov, **decay)
        self.scaler = optim.LossScale(model.backend)
        self.ema = optim.WeightAverage(model, recipe.ema_decay) if recipe.ema_decay else None
        self._reset_caches()

    def _reset_caches(self) -> None:
        """Recreate the weight cache and the CUDA graphs, which refer to arrays by address."""
        self._reset_weight_cache()
        self._step_runner = GraphRunner()
        self._epoch_graph: _EpochGraph | None = None

    def _reset_weight_cache(self) -> None:
        model = self.model
        # A user's module may change a weight inside `forward`, after its copy was made.
        is_built_in = all(is_scratchnet_code(type(module)) for module in model.modules())
        weights = [parameter.data for parameter in model.parameters()] if is_built_in else []
        self._cache_weights = model.backend.create_weight_cache(weights)

    def __getstate__(self) -> dict[str, Any]:
        caches = "_cache_weights", "_step_runner", "_epoch_graph"
        return {name: value for name, value in vars(self).items() if name not in caches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_caches()

    @property
    def result(self) -> nn.Module:
        """The model to validate and to save: the EMA if the recipe has one."""
        return self.ema.model if self.ema else self.model

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Train on one batch, and return its scalar loss without waiting for the device."""
        loss = self._step_runner(self._step, inputs, targets, owners=self._get_owners())
        self._finish_step()
        return loss

    def _finish_step(self) -> None:
        """Do the host's part of a step, which a graph's replay leaves out."""
        self.optimizer.increment_versions()
        if self.ema:
            self.ema.increment_versions()
        self.optimizer.backend.limit_queued_steps()

    def _get_owners(self) -> list[Any]:
        """Return the objects whose change invalidates the step's CUDA graph."""
        return [self.model, self.loss_fn, self.optimizer, self.scaler, self.ema]

    def _step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Run the forward pass, the backward pass and the update, and return the loss."""
        if self.optimizer.include_unfrozen():  # which moves the weights
            self._reset_weight_cache()
        self.optimizer.zero_grad()
        has_hooks = any(module.has_hooks for module in self.model.modules())
        with nullcontext() if has_hooks else self._cache_weights():  # a hook may change a weight
            loss = self.loss_fn(self.model(inputs), targets)
            loss.backward(self.scaler.scale)
        if self._max_grad_norm is not None:
            parameters = self.optimizer.parameters
            nn.utils.clip_grad_norm_(parameters, self._max_grad_norm, scaling=self.scaler)
        self.optimizer.step(self.scaler)
        if self.ema:
            self.ema.update()
        return loss.detach()

    def epoch(
        self,
        batches: BatchSource | DataLoader[Any],
        done: int,
        seed: int,
        on_step: Callable[[], object] = lambda: None,
    ) -> float:
        """Train one epoch, and return its mean loss.

        On a GPU, `CapturableBatches` are loaded inside the step's graph. A change to the model
        or the optimizer then takes effect at the next epoch, even if `on_step` makes it.

        Args:
            batches: The training data. A `DataLoader` must have the recipe's batch size.
            done: The number of completed epochs, which is this epoch's index.
            seed: Determines the batches, together with `done`.
            on_step: Called after each step.

        Raises:
            DivergenceError: If the loss or any tensor of the model is not finite afterwards.
        """
        if isinstance(batches, DataLoader):
            batches = _LoaderBatches(batches, self.recipe.batch_size, self.model.backend)
        recipe, step_count = self.recipe, self.recipe.count_steps(len(batches))
        backend = self.model.train().backend

        def get_lr(step_index: int) -> float:
            return recipe.schedule.get_lr(done + (step_index + 0.5) / step_count, recipe.epochs)

        # An epoch's graph advances only one learning rate.
        has_default_step = type(self).step is Trainer.step and len(self.optimizer.param_groups) == 1
        with np.errstate(all="ignore"):  # divergence is reported once, below
            if backend.supports_graphs and has_default_step and _is_capturable(batches):
                lrs = [*map(get_lr, range(step_count))]
                total_loss = self._replay_epoch(batches, lrs, [seed, done], on_step)
            else:
                total = Tensor(0.0, backend=backend)
                epoch_batches = batches.draw(step_count, recipe.batch_size, [seed, done])
                for step_index, batch in enumerate(epoch_batches):
                    self.optimizer.set_lr(get_lr(step_index))
                    total += self.step(*batch)
                    on_step()
                total_loss = total.item()
        # This includes batch norm's running statistics, which can overflow while the loss does not.
        arrays = [t.data for t in self.model.named_tensors().values() if t.dtype.kind == "f"]
        if not (math.isfinite(total_loss) and backend.are_finite(arrays)):
            raise DivergenceError(
                f"The loss stopped being finite in epoch {done + 1}. Any checkpoint before it is "
                "kept; start another run with a larger batch or a smaller network."
            )
        return float(total_loss / step_count)

    def _replay_epoch(
        self,
        batches: CapturableBatches,
        lrs: list[float],
        seed: list[int],
        on_step: Callable[[], object],
    ) -> float:
        """Run each step, with its batch loading, as one graph launch. Return the summed loss."""
        key = batches, len(lrs), self.recipe.batch_size, self.optimizer
        if self._epoch_graph is None or self._epoch_graph.key != key:
            self._epoch_graph = _EpochGraph(*key)
        graph, loader, backend = self._epoch_graph, self._epoch_graph.loader, self.optimizer.backend

        def load_and_step(*inputs: Tensor) -> None:
            batch = loader.load_batch(graph.step_index, *inputs)
            graph.advance_step(self._step(*batch).data)

        graph.start_epoch(lrs)
        step_inputs = loader.start_epoch(seed)
        graph.runner.set_owners([*self._get_owners(), loader, *loader.owners])
        for lr, inputs in zip(lrs, step_inputs, strict=True):  # no step may run past `lr_table`
            graph.runner.run(backend, load_and_step, *inputs)
            self.optimizer.param_groups[0].data["lr"] = lr  # the graph has set the array itself
            self._finish_step()
            on_step()
        return float(backend.to_host(graph.total_loss))

    def _get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return every tensor of the training state, keyed by its name in a checkpoint."""
        parts = {"model": get_stored_tensors(self.model)}
        for name, owner in ("optimizer", self.optimizer), ("scaling", self.scaler):
            parts[name] = rename_keys(owner.named_tensors(), get_member_names(type(owner)))
        if self.ema:
            stored_paths = get_stored_paths(self.ema.model)
            parts["average"] = rename_keys(self.ema.named_tensors(), stored_paths)
        return {f"{part}.{path}": tensor for part in parts for path, tensor in parts[part].items()}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return host copies of the state of the model, optimizer, loss scaler and EMA."""
        return {path: tensor.numpy() for path, tensor in self._get_checkpoint_tensors().items()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore a `state_dict`. The loss scaler's state is skipped unless both sides have it.

        So a checkpoint moves between devices with and without mixed precision.
        """
        if self.optimizer.include_unfrozen():
            self._reset_caches()
        if np.ndim(state.get("optimizer.steps", 0)):  # some parameters were unfrozen later
            self.optimizer.param_groups[0].separate_step_counts()
        tensors = self._get_checkpoint_tensors()
        skipped = {path for path in tensors.keys() ^ state.keys() if path.startswith("scaling.")}
        load_tensors(
            {path: tensor for path, tensor in tensors.items() if path not in skipped},
            {path: array for path, array in state.items() if path not in skipped},
        )
        for group in self.optimizer.param_groups:
            group.find_step_boundaries()
