"""With the same weights, the same logits as timm and PyTorch. `pytest -rP` shows the errors."""

from functools import partial

import pytest

from scratchnet import models
from scratchnet.errors import InputError
from scratchnet.models import hub
from scratchnet.nn import init, seeded
from tests.models.samples import assert_same_logits, compute_logits, make_images

CLASSES, LARGEST_LOGIT = 10, 5
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
PUBLISHED = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "inception-v3": "inception_v3.tv_in1k",
}
REFERENCES = {  # the images' side, and the network from `torch_backbones`
    "se-resnet101": (96, lambda r: r.build_gated_resnet(CLASSES, 101, r.SE)),
    "cbam-resnet18": (96, lambda r: r.build_gated_resnet(CLASSES, 18, r.CBAM)),
    "cbam-resnet101": (96, lambda r: r.build_gated_resnet(CLASSES, 101, r.CBAM)),
    "drn-d-22": (72, lambda r: r.build_drn(CLASSES, 18)),
    "drn-d-105": (72, lambda r: r.build_drn(CLASSES, 101)),
    "mpn-cov-resnet18": (224, lambda r: r.build_mpn_cov(CLASSES, 18, 256)),
    "mpn-cov-resnet101": (224, lambda r: r.build_mpn_cov(CLASSES, 101, 256)),
    "mpn-cov-512-resnet18": (224, lambda r: r.build_mpn_cov(CLASSES, 18, 512)),
    "mpn-cov-512-resnet101": (224, lambda r: r.build_mpn_cov(CLASSES, 101, 512)),
    "fast-mpn-cov-resnet18": (224, lambda r: r.build_mpn_cov(CLASSES, 18, 256, fast=True)),
    "fast-mpn-cov-512-resnet18": (224, lambda r: r.build_mpn_cov(CLASSES, 18, 512, fast=True)),
}


@pytest.fixture
def reference(torch):
    from tests.conformance import torch_backbones

    torch.manual_seed(0)
    return torch_backbones


def build_uninitialized(name, classes=CLASSES):
    with init.skip_init():
        return models.build(name, classes)


def compute_torch_logits(torch, peer, pixels, normalization=IMAGENET):
    x = (torch.tensor(pixels) - torch.tensor(normalization["mean"])) / torch.tensor(
        normalization["std"]
    )
    with torch.no_grad():
        return peer(x.permute(0, 3, 1, 2)).numpy()


def randomize_torch_weights(torch, peer, pixels):
    """Randomize the weights and biases, and give the norms statistics near those of `pixels`.

    Most units are left on: a hundred random layers that each cut half are chaotic, even against
    themselves in float64. The head is scaled to logits of a trained network's size.
    """
    norms = [module for module in peer.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for module in peer.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_uniform_(module.weight)
    for norm in norms:
        norm.momentum = 1
        norm.weight.data.uniform_(0.2, 0.6)
        norm.bias.data.uniform_(0, 0.6)
    if norms:
        compute_torch_logits(torch, peer.train(), pixels)
    for norm in norms:
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.8, 1.25)
    *_, head = (module for module in peer.modules() if isinstance(module, torch.nn.Linear))
    head.weight.data *= LARGEST_LOGIT / abs(compute_torch_logits(torch, peer.eval(), pixels)).max()
    return peer


def copy_weights_in_order(peer, network):
    sources = [t for key, t in peer.state_dict().items() if "num_batches_tracked" not in key]
    _mean, _std, *targets = network.named_tensors().values()
    for source, target in zip(sources, targets, strict=True):
        array = source.numpy()
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        assert array.squeeze().shape == target.data.squeeze().shape
        target.data[...] = array.reshape(target.shape)
    return network


def copy_weights_through_file(peer, name, directory):
    from safetensors.torch import save_file

    save_file(peer.state_dict(), path := directory / "peer.safetensors")
    message = models.load_pretrained(
        network := build_uninitialized(name), models.find_weights(name, path), head=True
    )
    path.unlink()
    assert ";" not in message, "nothing should be new or random"
    return network


def find_published_weights(name):
    try:
        hub.fetch_hub_file(f"timm/{PUBLISHED[name]}", "model.safetensors", "the test needs it")
    except InputError as error:
        pytest.skip(str(error))
    return models.find_weights(name)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights_give_timms_logits(torch, timm, name):
    weights, network = find_published_weights(name), build_uninitialized(name, 1000)
    models.load_pretrained(network, weights, head=True)
    file = {"file": str(weights.path)}
    peer = timm.create_model(PUBLISHED[name], pretrained=True, pretrained_cfg_overlay=file).eval()
    assert peer.pretrained_cfg["input_size"] == (3, network.side, network.side)
    pixels = make_images(network.side)
    expected = compute_torch_logits(torch, peer, pixels, peer.pretrained_cfg)
    assert_same_logits(compute_logits(network, pixels), expected)


@pytest.mark.usefixtures("timm")  # without the peers, no test uses the network
@pytest.mark.parametrize("plain", ["resnet18", "resnet50"])
@pytest.mark.parametrize("gate", ["se", "cbam"])
def test_new_gates_leave_the_published_logits_unchanged(gate, plain):
    weights, pixels = find_published_weights(plain), make_images(96)
    assert models.find_weights(f"{gate}-{plain}") == weights
    with seeded(0):
        gated, ungated = models.build(f"{gate}-{plain}", 1000), build_uninitialized(plain, 1000)
    for network in gated, ungated:
        models.load_pretrained(network, weights, head=True)
    assert_same_logits(compute_logits(gated, pixels), compute_logits(ungated, pixels))


@pytest.mark.parametrize("name", REFERENCES)
def test_a_backbone_gives_the_logits_of_its_reference(torch, reference, name):
    side, build = REFERENCES[name]
    peer = randomize_torch_weights(torch, build(reference), pixels := make_images(side))
    network = copy_weights_in_order(peer, build_uninitialized(name))
    exact = compute_torch_logits(
        torch, peer.double(), pixels.astype(float)
    )  # so the rounding is all ours
    assert_same_logits(compute_logits(network, pixels), exact)


def test_alexnet_from_a_file_with_torchvisions_keys_gives_its_logits(torch, reference, tmp_path):
    peer = randomize_torch_weights(
        torch, reference.build_alexnet(CLASSES), pixels := make_images(224)
    )
    network = copy_weights_through_file(peer, "alexnet", tmp_path)
    assert_same_logits(compute_logits(network, pixels), compute_torch_logits(torch, peer, pixels))


@pytest.mark.parametrize("name", ["resnet101", "se-resnet18", "se-resnet50"])
def test_a_file_that_timm_wrote_gives_its_logits(torch, timm, name, tmp_path):
    torch.manual_seed(0)
    peer = timm.create_model(name.replace("-", ""), num_classes=CLASSES)
    randomize_torch_weights(torch, peer, pixels := make_images(96))
    network = copy_weights_through_file(peer, name, tmp_path)
    assert_same_logits(compute_logits(network, pixels), compute_torch_logits(torch, peer, pixels))


def test_cbam_resnet_gives_the_logits_of_timms_resnet_with_its_cbam(torch, timm):
    torch.manual_seed(0)
    gate = {"attn_layer": partial(timm.layers.get_attn("cbam"), mlp_bias=True)}
    peer = timm.create_model("resnet50", num_classes=CLASSES, block_args=gate)
    randomize_torch_weights(torch, peer, pixels := make_images(96))
    network = copy_weights_in_order(peer, build_uninitialized("cbam-resnet50"))
    assert_same_logits(compute_logits(network, pixels), compute_torch_logits(torch, peer, pixels))
