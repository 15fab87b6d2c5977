import weakref

import numpy as np
import pytest

from scratchnet import Tensor, nn


def test_each_layer_gets_the_outputs_that_it_names():
    network = nn.Wiring([nn.ReLU(), nn.Sum(), nn.Join()], [[-1], [0, -1], [1, 0, -1]])
    x = Tensor([[-1.0, 2.0]], requires_grad=True)
    y = network(x)
    y.sum().backward()
    assert y.numpy().tolist() == [[-1, 4, 0, 2, -1, 2]]
    assert x.grad.numpy().tolist() == [[2, 4]]


def test_an_output_is_freed_after_its_last_use():
    network = nn.Wiring([nn.Tanh(), nn.Tanh(), nn.Sum(), nn.Tanh()], [[-1], [0], [0, 1], [2]])
    outputs, alive = network.iterate_outputs(Tensor(np.ones(3))), []
    first = weakref.ref(next(outputs)[1].data)
    for _ in outputs:
        alive.append(first() is not None)
    assert alive == [True, False, False]


@pytest.mark.parametrize("sources", [[[0]], [[-2]], [[-1], [0]]])
def test_a_source_must_be_an_earlier_layer(sources):
    with pytest.raises(ValueError):
        nn.Wiring([nn.ReLU()], sources)


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU), TypeError, r"write ReLU\(\)"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "unpack a list"),
        (lambda: setattr(nn.Sequential(nn.Tanh()), "head", nn.ReLU()), TypeError, "add_module"),
        (lambda: nn.ModuleList([Tensor([1.0])]), TypeError, "holds modules"),
        (lambda: nn.ModuleDict({"a.b": nn.ReLU()}), KeyError, "a dot"),
        (lambda: nn.ModuleDict({"train": nn.ReLU()}), KeyError, "another attribute"),
        (lambda: nn.ModuleList()(Tensor([1.0])), NotImplementedError, "ModuleList has no"),
        (lambda: nn.Sequential()[0], IndexError, "out of range"),
        (lambda: nn.Sequential().get_submodule("0"), AttributeError, "no submodule '0'"),
        (lambda: nn.Module().register_parameter("a", Tensor([1.0])), TypeError, "a Parameter"),
        (lambda: nn.Module().register_buffer("training", None), KeyError, "another attribute"),
    ],
)
def test_an_invalid_member_raises(create, error, message):
    with pytest.raises(error, match=message):
        create()


def test_a_sequential_keeps_its_stored_paths_as_it_is_edited():
    model = nn.Sequential(nn.Linear(1, 2, bias=False)).append(nn.ReLU())
    model.insert(0, nn.Tanh())
    model += [nn.Linear(2, 3, bias=False)]
    del model[2]
    assert list(model.state_dict()) == ["layers.1.weight", "layers.2.weight"]
    assert model.get_submodule("layers.2") is model.get_submodule("2") is model.layers[2]


def test_a_layer_is_replaced_through_the_path_that_named_modules_gives():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU()), nn.Sequential({"a": nn.ReLU()}))
    setattr(model, next(model.named_children())[0], nn.Tanh())
    for path, module in model.named_modules():
        if isinstance(module, nn.ReLU):
            parent_path, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent_path), name, nn.Tanh())
    assert model(Tensor([-20.0])).item() == pytest.approx(np.tanh(np.tanh(-1)))


def test_modules_assigned_in_an_empty_sequential_run_in_order():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__()
            self.first = nn.Sigmoid()
            self.second = nn.Tanh()

    assert Block()(Tensor([0.0])).item() == pytest.approx(np.tanh(0.5))
