"""SGD, Adam, AdamW and RMSprop, with PyTorch's arguments. `Optimizer` documents the shared ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from scratchnet.backends import Array
from scratchnet.errors import reject_attributes
from scratchnet.optim.groups import ParamGroup
from scratchnet.optim.optimizer import Optimizer, Params
from scratchnet.schema import stored_as
from scratchnet.tensor import check_boolean


@stored_as(momentum_buffer="velocity")
@reject_attributes(velocity="momentum_buffer")
class SGD(Optimizer):
    """Stochastic gradient descent with `momentum`, which is required, or with Nesterov's.

    `weight_decay` is an L2 penalty, added to the gradient. Unless `params` are in groups, it
    skips biases without `decay_all`, and a missing gradient counts as zeros.
    """

    state_names = ("momentum_buffer",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float | None = None,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        decay_all: bool | None = None,
    ) -> None:
        if isinstance(dampening, bool):
            raise TypeError(f"dampening must be 0, got {dampening}: pass `nesterov` by keyword")
        check_boolean("nesterov", nesterov)
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay,
            "nesterov": nesterov, "decay_all": decay_all,
        }  # fmt: skip
        super().__init__(params, defaults, is_dense=True)

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        if settings["momentum"] is None:
            raise TypeError(
                "SGD requires `momentum`: pass momentum=0.9 for scratchnet's former default, or "
                "momentum=0 for PyTorch's"
            )
        super()._check_settings(settings)

    def update(self, group: ParamGroup, arrays: Sequence[Array], **decay: Any) -> None:
        self.backend.sgd_update(
            *arrays, momentum=group["momentum"], nesterov=group["nesterov"], **decay
        )


@stored_as(exp_avg="mean", exp_avg_sq="square")
@reject_attributes(epsilon="eps", mean="exp_avg", square="exp_avg_sq")
class Adam(Optimizer):
    """Adam, whose `weight_decay` is an L2 penalty, added to the gradient.

    `betas` are the decay rates of the gradient's first and second moments, and `eps` is added to
    the denominator.
    """

    state_names = "exp_avg", "exp_avg_sq"
    counts_steps = True
    is_decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decay_all: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"decay_all": decay_all}, is_dense=self.is_decoupled)

    def update(self, group: ParamGroup, arrays: Sequence[Array], **decay: Any) -> None:
        self.backend.adamw_update(
            *arrays, betas=group["betas"], eps=group["eps"], is_decoupled=self.is_decoupled, **decay
        )


class AdamW(Adam):
    """Adam with decoupled weight decay. It treats biases and missing gradients as `SGD` does."""

    is_decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        decay_all: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decay_all=decay_all)


class RMSprop(Optimizer):
    """RMSprop, which divides the gradient by its root mean square plus `eps`.

    `alpha` is the decay rate of the mean square, and `weight_decay` is an L2 penalty.
    """

    state_names = "square_avg", "momentum_buffer"

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        *,
        decay_all: bool | None = None,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum, "decay_all": decay_all})

    def update(self, group: ParamGroup, arrays: Sequence[Array], **decay: Any) -> None:
        self.backend.rmsprop_update(
            *arrays, alpha=group["alpha"], eps=group["eps"], momentum=group["momentum"], **decay
        )
