"""Parameter groups, gradient clipping and hooks, under loss scaling and in a replayed graph."""

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn, optim
from scratchnet.cuda_graph import GraphRunner
from scratchnet.nn.utils import clip_grad_norm_, clip_grad_value_
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.closeness import assert_close


def train(backend, cls, clip, step_count=9):
    """Return the weights after steps with changing settings. On a GPU, step 3 overflows."""
    rng = np.random.default_rng(0)
    model = nn.ParameterList(rng.standard_normal(n, np.float32) for n in (5, 3, 6, 7)).to(backend)
    groups = [{"params": model[:3]}, {"params": model[3], "weight_decay": 0.3}]
    optimizer, scaling, runner = cls(groups, 0.1), optim.LossScale(backend), GraphRunner()

    def take_step(x):
        optimizer.zero_grad()
        sum((model[i] * model[i] * x).sum() for i in (0, 2, 3)).backward(scaling.scale)
        clip(model.parameters(), 2.0, scaling=scaling)
        optimizer.step(scaling)

    for step in range(step_count):
        optimizer.param_groups[1]["lr"] = 0.02 * step
        optimizer.param_groups[0]["weight_decay"] = 0.5 * (step > 5)
        if step != 3 or backend.initial_loss_scale:
            x = Tensor([1e38 if step == 3 else 0.1 * step + 0.1], backend=backend)
            runner(take_step, x, owners=[model, optimizer, scaling])
    return np.concatenate([parameter.numpy() for parameter in model])


@pytest.mark.parametrize(
    ("cls", "clip"), [(optim.Adam, clip_grad_norm_), (optim.RMSprop, clip_grad_value_)]
)
def test_a_new_lr_is_replayed_and_another_setting_is_captured_again(gpu, captures, cls, clip):
    with np.errstate(all="ignore"):
        assert_close(train(gpu, cls, clip), train(get_backend("portable"), cls, clip), 1e-5)
    assert len(captures) == 2


def test_a_trainer_clips_and_unfreezes_inside_its_graph(gpu, captures):
    def run(backend):
        with nn.seeded(0):
            model = nn.Sequential(nn.Linear(3, 3).freeze(), nn.Linear(3, 3)).to(backend)
        trainer = Trainer(model, Recipe(1, optim.Steps(1), optimizer="sgd"), max_grad_norm=0.01)
        trainer.optimizer.set_lr(1)
        start, x = model.state_dict(), Tensor(np.eye(3, dtype=np.float32), backend=backend)
        for step in range(6):
            if step == 3:
                model[0].unfreeze()
            trainer.step(x, x)
        return np.concatenate([(y - start[path]).ravel() for path, y in model.state_dict().items()])

    expected = run(get_backend("portable"))
    assert_close(run(gpu), expected, 3e-3)
    assert len(captures) == 2 and expected[:9].all() and np.linalg.norm(expected) < 0.2


def test_a_hook_added_after_the_capture_runs_in_every_step(gpu, captures):
    trainer, calls = Trainer(nn.Linear(3, 3).to(gpu), Recipe(1, optim.Steps(1))), []
    x = Tensor(np.eye(3, dtype=np.float32), backend=gpu)
    for step in range(7):
        if step == 3:
            trainer.model.register_forward_hook(lambda *_: calls.append(None))
        trainer.step(x, x)
    assert (len(calls), len(captures)) == (4, 1)


def test_a_weight_that_a_hook_changes_is_not_read_from_the_cache(gpu):
    model = nn.ConvNorm(8, 8).to(gpu)
    trainer = Trainer(model, Recipe(1, optim.Steps(0)), lambda y, _: y.mean())
    x = Tensor(np.random.default_rng(0).random((2, 4, 4, 8), np.float32), backend=gpu)
    assert trainer.step(x, x).item() > 0.1
    model.register_forward_pre_hook(lambda layer, _: layer.weight.data.fill(0))
    assert trainer.step(x, x).item() == 0
