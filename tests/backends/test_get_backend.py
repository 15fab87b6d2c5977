import pickle
import sys

import pytest

from scratchnet import Tensor, get_backend
from scratchnet.errors import InputError


def test_tensors_default_to_the_singleton_cpu_back_end():
    assert Tensor([1.0]).backend is get_backend("cpu") is get_backend(device="cpu")
    assert get_backend("cpu").name == "cpu"


@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_unpickled_tensor_is_on_the_same_back_end_object(device):
    pickled = pickle.dumps(Tensor([1.0], backend=get_backend(device)))
    assert pickle.loads(pickled).backend is get_backend(device)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CPU", ""])
def test_unknown_device_is_rejected_with_the_choices(device):
    with pytest.raises(InputError, match=f"no device '{device}': choose auto, cpu, cuda"):
        get_backend(device)


def test_gpu_without_cupy_is_rejected_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match="pip install"):
        get_backend("cuda:63")
