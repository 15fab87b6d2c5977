import pytest

from scratchnet.optim import Steps, WarmCosine


def test_warm_cosine_has_linear_warmup_then_cosine_decay():
    lrs = [WarmCosine(8, warmup=0.25).get_lr(epoch, 16) for epoch in (0, 1, 4, 8, 10, 12, 16)]
    assert lrs == pytest.approx([0, 2, 8, 6, 4, 2, 0])


def test_warm_cosine_allows_a_warmup_of_0_or_1():
    assert [WarmCosine(8, 0).get_lr(epoch, 2) for epoch in range(3)] == pytest.approx([8, 4, 0])
    assert [WarmCosine(8, 1).get_lr(epoch, 2) for epoch in range(3)] == pytest.approx([0, 4, 8])


def test_steps_change_the_lr_at_their_start_epochs():
    schedule = Steps(0.1, ((2, 0.01), (5, 0.5)))
    assert [schedule.get_lr(epoch, 9) for epoch in (0, 1.99, 2, 4.5, 5, 9)] == [
        0.1, 0.1, 0.01, 0.01, 0.5, 0.5,
    ]  # fmt: skip
    assert Steps(0.1).get_lr(7, 9) == 0.1
