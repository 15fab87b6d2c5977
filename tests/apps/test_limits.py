"""Input that exceeds a limit is rejected with that limit's message, under a memory cap."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest

from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet_apps.signs.inference import BUNDLED_MODEL
from tests.apps.detect.test_darknet import NEW_HEADER
from tests.data.frames.samples import add_frame, draw_scene, save_image, write_file
from tests.data.samples import write_images

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")

SCRIPT = """
import contextlib, io, json, os, resource, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # each thread reserves memory
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from scratchnet_apps.cli import main
for line in sys.argv[1:]:
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            main(line.split())
        except SystemExit as end:
            code = end.code
    print(json.dumps([code, out.getvalue()]))
"""
TRAIN = "--device cpu --out run"
DETECT = f"detect train boxes --backbone patches {TRAIN}"
CASES = {
    "signs predict huge.png --device cpu": "more than 120,000,000 pixels",
    f"signs train classes {TRAIN} --genome {'-'.join(['8'] * 20_000)}": "the limit is 64",
    f"signs train classes {TRAIN} --genome {'-'.join(['1024'] * 40)}": "a smaller network",
    f"signs train classes {TRAIN} --batch-size 4000": "memory of cpu; at most",
    f"signs search classes {TRAIN} --batch-size 4000": "memory of cpu; at most",
    f"weather train classes {TRAIN} --members resnet18 --batch-size 200": "memory of cpu; at most",
    f"weather train classes {TRAIN} --size 9000": "from 80 to 256",
    f"{DETECT} --batch-size 4000": "memory of cpu; at most",
    f"{DETECT} --size 9600": "from 64 to 2048",
    f"{DETECT} --width 100": "at most 4",
    f"{DETECT} --size 2048 --tile 32": "give a larger --tile",
    "info wide.safetensors": "can't be rebuilt",
    "info large.safetensors": "the limit is 2048",
    "detect import-darknet large.cfg maps.weights --out run": "from 1 to 2048",
    "detect import-darknet deep.cfg maps.weights --out run": "over 2,000 sections",
    "detect import-darknet maps.cfg maps.weights --out run": "a size of up to 256",
    "detect check laughs.yaml": "aliases expand to over 1 MB",
    f"signs train laughs.yaml {TRAIN}": "aliases expand to over 1 MB",
    "detect check deep.yaml": "nested too deeply",
    "detect check huge.yaml": "may have 1 MB",
    f"signs train huge.csv {TRAIN}": "may have 256 MB",
    "detect check huge.json": "may have 600 MB",
    "detect check deep.json": "too long or too deep",
    "detect check laughs --sheet sheet.jpg": "declares an entity",
}
MAPS = """[net]\nwidth=2048\nheight=2048
[convolutional]\nfilters=8192\nactivation=leaky
[convolutional]\nfilters=6\nactivation=linear
[yolo]\nanchors=3,4\nclasses=1
"""


def write_huge_png(path, side):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
    write_file(path, b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))


def write_texts(root):
    laughs = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))
    write_file(root / "laughs.yaml", "\n".join(["a0: &a0 lol", *laughs, "train: *a12"]))
    write_file(
        root / "laughs/a.xml", '<!DOCTYPE a [<!ENTITY a "lol"><!ENTITY b "&a;&a;">]><a>&b;</a>'
    )
    write_file(root / "deep.yaml", "train: " + "[" * 5000)
    write_file(root / "deep.json", "[" * 1_000_000)
    for name in "huge.yaml", "huge.csv", "huge.json":
        with (root / name).open("wb") as file:
            file.truncate(2**32)  # a sparse file, which uses no disk space


def write_models(root):
    write_file(root / "maps.cfg", MAPS)
    write_file(root / "maps.weights", NEW_HEADER + np.zeros(8192 * (4 + 6) + 6, "<f4").tobytes())
    write_file(root / "large.cfg", MAPS.replace("2048", "64000"))
    write_file(root / "deep.cfg", MAPS + "[dropout]\n" * 2000)
    arrays, header = read_tensors(BUNDLED_MODEL)
    write_tensors(root / "large.safetensors", arrays, header | {"preprocessing": {"side": 9000}})
    header["architecture"]["arguments"]["layers"][-1]["arguments"]["outputs"] = 10**9
    write_tensors(root / "wide.safetensors", arrays, header)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    write_images(root, *(f"classes/{name}/{i}.png" for name in "ab" for i in range(3)))
    add_frame(root / "boxes", "a", [("car", 8, 4, 40, 20)], draw_scene("a", (4000, 2000)), ".jpg")
    save_image(root / "laughs/a.png")
    write_huge_png(root / "huge.png", 11_000)
    write_texts(root)
    write_models(root)
    arguments = [sys.executable, "-c", SCRIPT, *CASES]
    done = subprocess.run(arguments, cwd=root, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    assert not (root / "run").exists()
    return dict(zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize(
    "arguments", CASES, ids=[f"{n} {cause}" for n, cause in enumerate(CASES.values())]
)
def test_oversized_input_is_rejected_with_its_limit(results, arguments):
    code, output = results[arguments]
    assert code == 1 and CASES[arguments] in output
