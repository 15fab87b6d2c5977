"""The `Module` API: the same lines on PyTorch and on scratchnet, and PyTorch's weights on ours."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import scratchnet.data
from scratchnet import Tensor, nn, optim
from scratchnet.export import export
from scratchnet.modelfile import Model
from scratchnet.nn.utils import load_torch_state_dict
from tests.backends.closeness import assert_close


def build_network(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(4))
            self.register_parameter("shift", nn.Parameter(torch.zeros(4), requires_grad=False))
            self.register_buffer("mask", torch.ones(4))
            self.register_buffer("positions", torch.arange(4.0), persistent=False)
            self.stem = nn.Sequential(OrderedDict(fc=nn.Linear(4, 4), act=nn.Tanh()))
            self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
            self.heads = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.LayerNorm(4)})
            self.gains = nn.ParameterList([torch.ones(4), nn.Parameter(torch.ones(1))])
            self.offsets = nn.ParameterDict({"a": torch.ones(4)})
            self.add_module("tied", self.blocks[1])

        def forward(self, x):
            x = self.stem(x * self.scale + self.shift + self.positions) * self.mask
            for block in self.blocks:
                x = block(x).tanh()
            return self.heads["a"](x) * self.gains[0] + self.offsets["a"], self.heads.b(
                self.tied(x)
            )

    return Network()


def create_networks(torch):
    torch.manual_seed(0)
    ours, theirs = build_network(scratchnet), build_network(torch)
    load_torch_state_dict(ours, theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize(
    "code",
    [
        "names(m.named_parameters())",
        "names(m.named_parameters('net', remove_duplicate=False))",
        "names(m.named_parameters(recurse=False))",
        "[p.requires_grad for p in m.parameters()], next(m.parameters()).tolist()",
        "names(m.named_buffers()), len(list(m.buffers()))",
        "names(m.named_children()), types(m.children())",
        "names(m.named_modules()), types(m.modules())",
        "names(m.named_modules(prefix='net', remove_duplicate=False))",
        "list(m.state_dict())",
        "m.get_submodule('blocks.1') is m.tied, m.get_submodule('stem.fc') is m.stem[0]",
        "(seen := [], m.apply(seen.append) is m, types(seen))[1:]",
        "[p.requires_grad for p in m.requires_grad_(False).parameters()]",
        "[str(b.dtype)[-7:] for b in [*m.double().buffers(), *m.to(torch.float32).buffers()][2:]]",
        "[*m.stem.load_state_dict({'fc.bias': torch.ones(4), 'x': torch.ones(1)}, strict=False)]",
        "len(m.blocks), m.blocks[-1] is m.blocks[2], types([m.blocks[1:], m.stem[:1]])",
        "names(m.stem[1:].named_children()), names(m.blocks[1:].named_children())",
        "names(m.stem.append(nn.ReLU()).named_children()), types(m.stem)",
        "(m.blocks.insert(1, nn.ReLU()), m.blocks.pop(0), names(m.blocks.named_parameters()))[2]",
        "types(m.blocks + m.blocks[:1]), len(m.blocks), types(reversed(m.stem))",
        "(setattr(m.stem, 'act', nn.ReLU()), m.stem.__setitem__(0, nn.Tanh()), types(m.stem))[2]",
        "(m.heads.update([('c', nn.ReLU())]), m.heads.pop('a'), list(m.heads), 'b' in m.heads)[2:]",
        "types(nn.Sequential(nn.Tanh(), nn.ReLU()).extend([nn.Sigmoid()])[::2])",
        "types([nn.Sequential(nn.Tanh(), nn.Sequential(nn.ReLU())).get_submodule('1.0')])",
        "repr(nn.Sequential(nn.ReLU(), nn.ModuleList([nn.Tanh(), nn.Tanh(), nn.Sequential()])))",
        "repr(nn.ModuleDict({'a': nn.Linear(2, 3, bias=False), 'b': nn.Module()}))",
    ],
)
def test_expression_matches_pytorch(code, torch):
    helpers = {
        "names": lambda pairs: [name for name, _ in pairs],
        "types": lambda items: [type(item).__name__ for item in items],
    }
    actual, expected = (
        eval(code, helpers | {"m": build_network(library), "nn": library.nn, "torch": library})
        for library in (scratchnet, torch)
    )
    assert actual == expected


def test_hooks_change_outputs_as_in_pytorch(torch, rng):
    x, results = rng.standard_normal((2, 4), np.float32), []
    for library, model in zip((scratchnet, torch), create_networks(torch), strict=True):
        seen, layer = [], model.blocks[1]
        handle = layer.register_forward_hook(lambda _, args, y: y + args[0])
        layer.register_forward_hook(lambda _, args, y: 2 * y, prepend=True)
        layer.register_forward_pre_hook(lambda _, args: args[0] - 1)
        model.register_forward_pre_hook(lambda _, args, kw: ((-kw["x"],), {}), with_kwargs=True)
        model.stem.register_forward_hook(
            lambda *args, seen=seen: seen.append(args[3]), with_kwargs=True
        )
        seen += model(x=library.tensor(x))
        handle.remove()
        seen += model(x=library.tensor(x))
        results.append(np.stack([y.detach().numpy() for y in seen]))
    assert_close(*results)


def test_a_pytorch_training_loop_gives_the_same_losses(torch, rng):
    arrays, histories = (rng.standard_normal((12, 4), np.float32), rng.integers(4, size=12)), []
    runs = (scratchnet, optim, scratchnet.data), (torch, torch.optim, torch.utils.data)
    for (library, optimizers, data), model in zip(runs, create_networks(torch), strict=True):
        loader = data.DataLoader(data.TensorDataset(*map(library.tensor, arrays)), 5)
        optimizer = optimizers.Adam(model.parameters(), weight_decay=0.01)
        scheduler = optimizers.lr_scheduler.OneCycleLR(optimizer, 0.05, 4 * len(loader))
        histories.append([])
        for _ in range(4):
            for x, labels in loader:
                model.zero_grad()
                (loss := library.nn.functional.cross_entropy(sum(model(x)), labels)).backward()
                library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                histories[-1].append(loss.item())
    assert_close(*histories, 1e-4)


def build_convolutional_network(nn):
    return nn.Sequential(
        nn.Conv2d(3, 3, 3, padding=1),
        nn.BatchNorm2d(3),
        nn.ConvTranspose2d(3, 3, 3),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(3 * 4 * 5, 6),
        nn.Linear(6, 6),
    ).eval()


def test_converted_weights_give_the_outputs_of_pytorch(torch, rng):
    ours, theirs = build_convolutional_network(nn), build_convolutional_network(torch.nn)
    state = {key: value.numpy() for key, value in theirs.state_dict().items()}
    with pytest.raises(ValueError, match=r"flattened_channels=\{'5': 3\}"):
        load_torch_state_dict(ours, state)
    load_torch_state_dict(ours, state, flattened_channels={"5": 3})
    x = rng.standard_normal((2, 2, 3, 3), np.float32)
    assert_close(ours(Tensor(x)), theirs(torch.tensor(x).permute(0, 3, 1, 2)).detach().numpy())


def test_converted_attention_and_embedding_give_the_outputs_of_pytorch(torch):
    def build(nn):
        return nn.ModuleList([nn.Embedding(4, 4), nn.MultiheadAttention(4, 2, batch_first=True)])

    ours, theirs, outputs = build(nn), build(torch.nn), []
    load_torch_state_dict(ours, theirs.bfloat16().state_dict())
    for library, (embedding, attention) in (scratchnet, ours), (torch, theirs.float()):
        x = embedding(library.tensor([[0, 3, 1]]))
        outputs.append(attention(x, x, x)[0].detach().numpy())
    assert_close(*outputs)


def test_load_state_dict_refuses_square_weights_of_pytorch(torch):
    with pytest.raises(TypeError, match="load_torch_state_dict"):
        nn.Linear(4, 4).load_state_dict(torch.nn.Linear(4, 4).state_dict())
    with pytest.raises(ValueError, match="load_torch_state_dict"):
        nn.Linear(3, 4).load_state_dict({"weight": np.ones((4, 3))}, strict=False)


def save_and_load(model, directory):
    Model(model, (), side=4).save(directory / "model.safetensors")
    return Model.load(directory).network


@pytest.mark.parametrize(
    "duplicate",
    [lambda x, _: copy.deepcopy(x), lambda x, _: nn.fold(x), save_and_load],
    ids=["deepcopy", "fold", "model file"],
)
def test_a_pytorch_style_network_is_copied_and_saved(duplicate, tmp_path, rng):
    model, x = build_network(scratchnet), Tensor(rng.standard_normal((2, 4), np.float32))
    model.register_forward_hook(lambda *_: None)
    model.mask *= 2
    copied = duplicate(model, tmp_path)
    assert copied.tied is copied.blocks[1] is not model.tied
    assert_close(scratchnet.stack(copied(x)), scratchnet.stack(model(x)))


def test_edited_containers_are_saved_and_pickled(tmp_path):
    model = nn.Sequential(OrderedDict(fc=nn.Linear(2, 2), act=nn.ReLU()))
    model.fc = nn.Linear(2, 3)
    model.add_module("heads", nn.ModuleDict(iter([("a", nn.ModuleList(iter([nn.Tanh()])))])))
    model.heads["a"].append(nn.Linear(3, 1))
    for copied in save_and_load(model, tmp_path), pickle.loads(pickle.dumps(model)):
        assert repr(copied) == repr(model)
        np.testing.assert_equal(copied.state_dict(), model.state_dict())


def test_a_pytorch_style_network_exports_both_outputs(tmp_path, rng):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = build_network(scratchnet), rng.standard_normal((3, 4), np.float32)
    model.stem.register_forward_hook(lambda _, args, y: y + args[0])
    export(model, (4,), tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    assert_close(np.stack(outputs), scratchnet.stack(model(Tensor(x))))
