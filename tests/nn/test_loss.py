import math

import numpy as np
import pytest

import scratchnet as sn
import scratchnet.nn.functional as F
from scratchnet import nn
from scratchnet.ops.loss import CrossEntropy
from scratchnet.tensor import observing
from tests.backends.closeness import assert_close

LOGITS, LABELS = sn.zeros(2, 3), sn.tensor([0, 2])


def test_a_number_is_not_taken_for_class_weights():
    with pytest.raises(TypeError, match="label_smoothing by its keyword"):
        F.cross_entropy(LOGITS, LABELS, 0.1)


def test_logits_with_classes_second_are_refused():
    with pytest.raises(ValueError, match="classes last"):
        F.cross_entropy(sn.zeros(2, 3, 8, 8), sn.zeros(2, 8, 8).long())


def test_the_plain_mean_is_one_fused_operation():
    operations = []
    with observing(lambda function, *_: operations.append(type(function))):
        nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)(LOGITS, LABELS)
    assert operations == [CrossEntropy]


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize("weight", [None, sn.ones(3)])
def test_a_batch_of_ignored_labels_gives_nan_but_no_gradient(weight):
    logits = sn.zeros(2, 3, requires_grad=True)
    loss = F.cross_entropy(logits, sn.tensor([-100, -100]), weight)
    loss.backward()
    assert math.isnan(loss.item()) and not logits.grad.numpy().any()


def test_only_a_label_out_of_range_gives_nan():
    labels = sn.tensor(np.array([1, 3, 255], np.uint8))
    losses = F.nll_loss(-sn.ones(3, 3), labels, ignore_index=255, reduction="none")
    assert np.array_equal(losses.numpy(), [1, np.nan, 0], equal_nan=True)


@pytest.mark.parametrize("target", [[0], [[1.0, 0, 0]]])
def test_a_masked_logit_leaves_the_loss_finite(target):
    logits = sn.tensor([[0, 0, -math.inf]], requires_grad=True)
    loss = F.cross_entropy(logits, sn.tensor(target), reduction="sum")
    loss.backward()
    assert_close([loss.item(), *logits.grad.tolist()[0]], [math.log(2), -0.5, 0.5, 0])


def test_binary_cross_entropy_is_finite_at_certainty():
    p = sn.tensor([0.0, 1, 0, 1], requires_grad=True)
    losses = F.binary_cross_entropy(p, sn.tensor([0.0, 1, 1, 0]), reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [0, 0, 100, 100]
    assert_close(p.grad, [0, 0, -1e12, 1e12])


def test_a_sum_of_float16_errors_does_not_overflow():
    assert F.mse_loss(sn.full((4,), 300.0).half(), sn.zeros(4).half()).item() == 90_000


def test_a_target_that_broadcasts_warns_or_raises():
    with pytest.warns(UserWarning, match=r"\(4,\) broadcasts against an input of \(4, 1\)"):
        F.mse_loss(sn.zeros(4, 1), sn.zeros(4))
    with pytest.raises(ValueError, match=r"target.shape == \(4, 1\)"):
        F.binary_cross_entropy_with_logits(sn.zeros(4, 1), sn.zeros(4))


def test_a_modules_options_can_be_changed_and_its_weights_move_with_it():
    criterion = nn.CrossEntropyLoss(weight := sn.tensor([1.0, 1, 3])).to("portable")
    criterion.reduction = "none"
    assert_close(criterion(LOGITS.to("portable"), LABELS.numpy()), np.log([3, 27]))
    assert weight.backend.name == "cpu"
    criterion.reduction = "average"
    with pytest.raises(ValueError, match="reduction must be"):
        criterion(LOGITS.to("portable"), LABELS.numpy())
