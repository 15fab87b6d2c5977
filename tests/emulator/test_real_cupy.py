"""The fake CuPy offers nothing that the real CuPy lacks. CuPy imports with no GPU."""

import inspect
import operator
import re

import pytest

from tests.emulator import arrays, fake_cupy, memory, streams

cupy = pytest.importorskip("cupy", reason="needs the extra `nvrtc`")

CLASSES = "Stream", "Event"
CLASS_ATTRIBUTES = {*vars(type("Empty", (), {})), "__firstlineno__", "__static_attributes__"}
REIMPLEMENTED = (  # noqa: SIM905
    "asarray asnumpy empty ndarray.set RawModule cuda.Stream cuda.Stream.record cuda.Event "
    "cuda.get_elapsed_time cuda.MemoryPointer cuda.UnownedMemory cuda.using_allocator"
).split()


def list_parameters(function):
    """Return the parameter names, which a compiled function has only in its docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.search(r"\((.*)\)", function.__doc__)[1]
        return [re.search(r"(\w+)(=|$)", part)[1] for part in listed.split(", ") if part != "*"]


def test_every_name_is_in_cupy():
    fake = fake_cupy.create_fake_cupy()
    data = fake.ones(1).data
    for fake_part, real_part in [
        (fake, cupy),
        (fake.cuda, cupy.cuda),
        (fake.cuda.runtime, cupy.cuda.runtime),
        (fake.cuda.nvrtc, cupy.cuda.nvrtc),
        (fake.cuda.Device(0), cupy.cuda.Device),
        (fake.RawModule("", name_expressions=()), cupy.RawModule),
        (fake.add, cupy.add),
        (fake.lib.stride_tricks, cupy.lib.stride_tricks),
        (fake.ndarray, cupy.ndarray),
        (data, cupy.cuda.MemoryPointer),
        (memory.MemoryPool, cupy.cuda.MemoryPool),
        (streams.Graph, cupy.cuda.Graph),
        *((getattr(fake.cuda, name), getattr(cupy.cuda, name)) for name in CLASSES),
    ]:
        names = {
            name for name in vars(fake_part) if not re.match("_[a-z]", name)
        } - CLASS_ATTRIBUTES
        assert names <= set(dir(real_part))


@pytest.mark.parametrize(
    ("owner", "table"), [(cupy, arrays.FUNCTIONS), (cupy.ndarray, arrays.METHODS)]
)
def test_every_keyword_is_in_cupy(owner, table):
    for name, keywords in table.items():
        assert set(keywords.split()) <= set(list_parameters(getattr(owner, name))), name


def test_ufuncs_are_ufuncs_in_cupy_and_take_those_keywords():
    assert all(isinstance(getattr(cupy, name), cupy.ufunc) for name in arrays.UFUNCS)
    documented = re.findall(r"^    (\w+).*: ", inspect.getdoc(cupy.ufunc.__call__), re.MULTILINE)
    assert set(arrays.UFUNC_KEYWORDS.split()) <= set(documented)


@pytest.mark.parametrize("name", REIMPLEMENTED)
def test_functions_written_for_the_fake_take_cupys_parameters_in_order(name):
    fake_part, real_part = (
        list_parameters(operator.attrgetter(name)(m)) for m in (fake_cupy.create_fake_cupy(), cupy)
    )
    assert fake_part == [parameter for parameter in real_part if parameter in fake_part]
