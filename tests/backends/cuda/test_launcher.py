from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.launcher import FastDivmod
from scratchnet.errors import InputError

CODE = """
#include "common.cuh"
constexpr int MAX_TERMS = 3;
struct Term {
  bool is_negative;  // so that the pointer needs padding
  const float* value;
};
struct TermList {
  Term items[MAX_TERMS];
  int count;
};
template <typename T, int VECTOR_SIZE>
__global__ void affine(const AlignedArray<T, VECTOR_SIZE>* x, T* y, float factor, TermList terms,
                       OPTIONAL const AlignedArray<float, VECTOR_SIZE>* shift, FastDivmod period,
                       int count) {
  const int index = get_thread_index();
  if (index >= count) return;
  float value = x[index][0] * factor + divmod(index, period).remainder;
  if (shift) value += (*shift)[0];
  for (int i = 0; i < terms.count; ++i)
    value += terms.items[i].is_negative ? -*terms.items[i].value : *terms.items[i].value;
  y[index] = T(value);
}
"""
Term = namedtuple("Term", "is_negative value")


@pytest.fixture
def arguments(gpu, monkeypatch):
    """A valid call of the kernel above."""
    files = compiler._read_files() | {"affine.cu": CODE}
    monkeypatch.setattr(compiler, "_read_files", lambda: files)
    monkeypatch.setattr(compiler, "parse_kernels", compiler.parse_kernels.__wrapped__)
    x, y = gpu.xp.ones((4, 8), np.float16), gpu.xp.ones(4, np.float16)
    terms = [Term(True, gpu.xp.full(1, 30, np.float32)), Term(False, gpu.xp.ones(1, np.float32))]
    arrays = {"x": x, "y": y, "terms": terms, "shift": None}
    return arrays | {"factor": 0.5, "period": 2, "count": 4, "VECTOR_SIZE": 8}


def test_numbers_structs_and_none_arrive_as_the_kernel_declares_them(gpu, arguments):
    gpu.launch("affine", (1,), **arguments | {"count": np.int64(3)})
    assert gpu.to_host(arguments["y"]).tolist() == [-28.5, -27.5, -28.5, 1]


SwappedTerm = namedtuple("SwappedTerm", "value is_negative")
INVALID = {
    "host array": (lambda xp: {"y": np.ones(4, np.float16)}, "y: ndarray is not an array on"),
    "no array": (lambda xp: {"y": None}, "y: NoneType is not an array"),
    "dtype": (lambda xp: {"shift": xp.ones(8)}, "shift: expected float32, got float64"),
    "two types for T": (lambda xp: {"y": xp.ones(4, np.float32)}, "y: expected float16"),
    "type not compiled": (lambda xp: {"x": xp.ones((4, 8))}, "compiled for T in"),
    "size not compiled": (lambda xp: {"VECTOR_SIZE": 4}, r"VECTOR_SIZE in \(1, 8\), not 4"),
    "strided": (lambda xp: {"shift": xp.ones(16, np.float32)[::2]}, "not contiguous"),
    "misaligned": (lambda xp: {"shift": xp.ones(9, np.float32)[1:]}, "not aligned"),
    "partial vector": (lambda xp: {"shift": xp.ones(12, np.float32)}, "not whole vectors"),
    "float for int": (lambda xp: {"count": 4.0}, "count: expected int, got float"),
    "array for float": (lambda xp: {"factor": xp.ones((), np.float32)}, "argument factor"),
    "too large": (lambda xp: {"count": np.int64(2**31)}, "count: .*(out of bounds|too large)"),
    "zero divisor": (lambda xp: {"period": 0}, "period: expected a positive divisor"),
    "unknown name": (lambda xp: {"facto": 0}, r"unknown arguments \['facto'\]"),
    "field order": (lambda xp: {"terms": [SwappedTerm(0, 0)]}, "expected a Term with the fields"),
    "field dtype": (lambda xp: {"terms": [Term(True, xp.ones(1))]}, "terms: expected float32"),
    "long list": (lambda xp: {"terms": [None] * 4}, "expected 1 to 3 items, got 4"),
}


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_argument_is_rejected_by_name(gpu, arguments, case):
    make_change, message = INVALID[case]
    with pytest.raises(TypeError, match=message):
        gpu.launch("affine", (1,), **arguments | make_change(gpu.xp))


def test_a_missing_argument_is_rejected(gpu, arguments):
    del arguments["shift"]
    with pytest.raises(TypeError, match=r"missing arguments \['shift'\]"):
        gpu.launch("affine", (1,), **arguments)


@pytest.mark.parametrize("grid", [(), (0,), (1, 65536), (1, 1, 1, 1)])
def test_an_impossible_grid_is_rejected(gpu, arguments, grid):
    with pytest.raises(ValueError, match="grid"):
        gpu.launch("affine", grid, **arguments)


def test_an_array_too_large_to_index_asks_for_a_smaller_batch(gpu, arguments, monkeypatch):
    monkeypatch.setattr("scratchnet.backends.cuda.launcher.MAX_ELEMENT_COUNT", 31)
    with pytest.raises(InputError, match="smaller batch"):
        gpu.launch("affine", (1,), **arguments)


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_fast_divmod_is_exact_in_32_bits(number, divisor):
    _, multiplier, shift = FastDivmod.from_divisor(divisor)
    multiple = number // divisor * divisor
    for dividend in number, multiple, max(multiple - 1, 0):
        total = (dividend * multiplier >> 32) + dividend
        assert max(multiplier, total) < 2**32
        assert total >> shift == dividend // divisor


def test_every_kernel_is_parsed():
    declared = sum(text.count("__global__") for text in compiler._read_files().values())
    assert declared == len(compiler.parse_kernels())
