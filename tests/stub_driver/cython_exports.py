"""Replaces a Cython module's functions, for its Python callers and its Cython callers alike.

A module exports C function pointers as capsules in `__pyx_capi__`, each named by its signature.
Other Cython modules read them once, when they are imported.
"""

import ctypes
import re

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_create_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}


def replace_functions(module, functions):
    """`functions` maps names to replacements, which get only the required parameters from C."""
    for name, function in functions.items():
        signature = _get_capsule_name(module.__pyx_capi__[name])
        result, parameters = re.fullmatch(r"(.*?) ?\((.*)\)", signature.decode()).groups()
        required = re.sub(r"^void$|(, )?int __pyx_skip_dispatch.*", "", parameters)
        types = [_C_TYPES[text] for text in [result, *filter(None, required.split(", "))]]
        callback = ctypes.PYFUNCTYPE(*types)(function)
        for referent in callback, signature:  # CuPy calls these until the interpreter has exited
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(referent))
        address = ctypes.cast(callback, ctypes.c_void_p)
        module.__pyx_capi__[name] = _create_capsule(address, signature, None)
        setattr(module, name, function)
