"""NumPy's dtypes under PyTorch's names."""

import numpy as np
from numpy import dtype, finfo, iinfo

__all__ = [
    "bool", "double", "dtype", "finfo", "float", "float16", "float32", "float64", "half", "iinfo",
    "int", "int8", "int16", "int32", "int64", "long", "short", "uint8",
]  # fmt: skip

bool = dtype(np.bool)
uint8 = dtype(np.uint8)
int8 = dtype(np.int8)
int16 = short = dtype(np.int16)
int32 = int = dtype(np.int32)
int64 = long = dtype(np.int64)
float16 = half = dtype(np.float16)
float32 = float = dtype(np.float32)
float64 = double = dtype(np.float64)
