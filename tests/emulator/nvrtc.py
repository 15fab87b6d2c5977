"""A fake `cupy.cuda.nvrtc`. Its image holds the source, which g++ builds at a launch."""

import json
from pathlib import Path
from types import SimpleNamespace

API = SimpleNamespace(
    NVRTCError=RuntimeError,
    getVersion=lambda: (13, 0),
    getSupportedArchs=lambda: (61, 75, 80, 86, 90, 120),
    createProgram=lambda src, name, headers, include_names: [src, []],
    addNameExpression=lambda prog, name: prog[1].append(name),
    compileProgram=lambda prog, options: None,
    getProgramLog=lambda prog: "",
    getLoweredName=lambda prog, name: name,
    getCUBIN=lambda prog: json.dumps(prog).encode(),
    destroyProgram=lambda prog: None,
)


def read_image(path):
    """Return the source and the name expressions."""
    return json.loads(Path(path).read_bytes().rstrip(b"\0"))
