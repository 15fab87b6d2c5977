import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from filelock import FileLock

from scratchnet.data.classes import ImageClass
from scratchnet.data.dataset import ImageSet
from scratchnet.errors import InputError
from scratchnet_apps.signs import dataset
from scratchnet_apps.signs.dataset import GTSRB_CLASSES, mirror_alternate_images, open_signs
from tests.data.samples import get_shared_data, make_track_paths, write_images


def get_class_names(catalog):
    return {image_class.key: image_class.name for image_class in catalog.classes}


def test_gtsrb_gets_its_class_names_and_loses_only_the_leaked_track(tmp_path):
    images = tmp_path / "GTSRB/Final_Training/Images"
    write_images(images, *make_track_paths("00013", [23]), *make_track_paths("00014", [22, 23]))
    catalog = open_signs(tmp_path)
    assert get_class_names(catalog) == {"13": "Yield", "14": "Stop"}
    assert {entry.track_id for entry in catalog.entries} == {("13", 23), ("14", 22)}
    assert "omits its 3 images" in catalog.notes[0]


@pytest.mark.parametrize(
    "paths",
    [
        [f"{key}/00001.png" for key in range(43)],
        [f"{key}/00100_00000.png" for key in range(43)],
        [f"{key}/00000_00000.png" for key in range(44)],
        make_track_paths("13", [0]) + make_track_paths("14", [23]),
    ],
)
def test_other_numbered_classes_are_unchanged(tmp_path, paths):
    write_images(tmp_path, *paths)
    catalog = open_signs(tmp_path)
    assert get_class_names(catalog)["14"] == "14"
    assert len(catalog.entries) == len(paths)


@pytest.mark.parametrize("level", [".", "Train", "Train.csv"])
def test_the_kaggle_layout_is_recognized(level):
    catalog = open_signs(get_shared_data("gtsrb-sample") / level)
    assert (len(catalog.entries), len(catalog.classes)) == (129, 43)
    assert get_class_names(catalog)["17"] == "No entry"


def test_only_signs_whose_mirror_image_is_a_class_are_mirrored(rng):
    keep_right, keep_left, give_way, stop, turn_right = (
        GTSRB_CLASSES[i] for i in (38, 39, 13, 14, 33)
    )
    classes = keep_right, keep_left, give_way, stop, turn_right, ImageClass("15", "15")
    pixels, labels = rng.integers(0, 256, (12, 2, 2, 3), np.uint8), np.repeat(np.arange(6), 2)
    mirrored = mirror_alternate_images(ImageSet(pixels, labels, ("",) * 12), classes)
    assert mirrored.labels.tolist() == [0, 1, 1, 0, 2, 2, 3, 3, 4, 4, 5, 5]
    expected = [image[:, ::-1] if i in (1, 3, 5) else image for i, image in enumerate(pixels)]
    assert np.array_equal(mirrored.pixels, expected)


FILES = {"GTSRB/Final_Training/a.ppm": b"a" * 900, "GTSRB/Final_Test/b.ppm": b"b", "GT.csv": b"c"}
FIRST_ARCHIVE = "GTSRB_Final_Training_Images.zip"


def create_zip(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        start = (
            int(self.headers["Range"].removeprefix("bytes=")[:-1]) if server.supports_ranges else 0
        )
        server.requests.append((name, start))
        if name not in server.archives:
            return self.send_error(404)
        if not (body := server.archives[name][start:]):
            return self.send_error(416)
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.max_bytes])


@pytest.fixture
def server(monkeypatch):
    """A loopback server of three tiny archives, whose checksums replace the extract_member ones."""
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as server:

        def publish(name, content):
            server.archives[name] = content
            monkeypatch.setitem(dataset.ARCHIVE_MD5S, name, hashlib.md5(content).hexdigest())

        server.archives, server.requests, server.supports_ranges, server.max_bytes = (
            {},
            [],
            True,
            None,
        )
        server.publish = publish
        for name, member in zip(dataset.ARCHIVE_MD5S, FILES.items(), strict=True):
            publish(name, create_zip(*member))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download_files(server, target, **options):
    dataset.download_gtsrb(target, base_url=f"http://127.0.0.1:{server.server_port}", **options)
    return {name: (target / name).read_bytes() for name in FILES}


def test_the_archives_are_downloaded_and_extracted(server, tmp_path):
    progress_calls = []
    assert (
        download_files(
            server, tmp_path / "new", progress=lambda *arguments: progress_calls.append(arguments)
        )
        == FILES
    )
    assert progress_calls == [
        (name, len(body), len(body)) for name, body in server.archives.items()
    ]


def test_a_second_call_restores_files_without_downloading(server, tmp_path):
    download_files(server, tmp_path)
    (tmp_path / "GT.csv").unlink()
    assert download_files(server, tmp_path) == FILES
    assert len(server.requests) == 3


@pytest.mark.parametrize(("supports_ranges", "start"), [(True, 499), (False, 0)])
def test_an_interrupted_download_resumes(server, tmp_path, supports_ranges, start):
    server.supports_ranges, server.max_bytes = supports_ranges, 500
    with pytest.raises(InputError, match="again to resume"):
        download_files(server, tmp_path)
    server.max_bytes = None
    assert download_files(server, tmp_path) == FILES
    assert server.requests[1] == (FIRST_ARCHIVE, start)


@pytest.mark.parametrize("size", [100, 5000])
def test_a_corrupt_download_is_not_extracted_and_a_retry_succeeds(server, tmp_path, size):
    (tmp_path / f".{FIRST_ARCHIVE}.part").write_bytes(bytes(size))
    with pytest.raises(InputError, match="wrong MD5"):
        download_files(server, tmp_path)
    assert not (tmp_path / "GTSRB").exists()
    assert download_files(server, tmp_path) == FILES


def test_another_file_of_the_same_name_is_not_overwritten(server, tmp_path):
    (tmp_path / FIRST_ARCHIVE).write_text("mine")
    with pytest.raises(InputError, match="move it away"):
        download_files(server, tmp_path)
    assert (tmp_path / FIRST_ARCHIVE).read_text() == "mine"


@pytest.mark.parametrize("name", ["../out.txt", "a/../../out.txt", "{}/out.txt", "link/out.txt"])
def test_nothing_is_written_outside_the_target(server, tmp_path, name):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/link").symlink_to(tmp_path)
    server.publish(FIRST_ARCHIVE, create_zip(name.format(tmp_path), b"x"))
    with pytest.raises(InputError, match="would be extracted outside"):
        download_files(server, tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


def test_a_missing_archive_is_named(server, tmp_path):
    del server.archives[FIRST_ARCHIVE]
    with pytest.raises(InputError, match=f"{FIRST_ARCHIVE}: .*404"):
        download_files(server, tmp_path)


def test_a_second_writer_is_refused(server, tmp_path):
    with FileLock(tmp_path / ".download.lock"), pytest.raises(InputError, match="another download"):
        download_files(server, tmp_path)


def test_a_target_that_is_a_file_is_refused(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="choose a writable directory"):
        download_files(server, tmp_path / "file")


def test_an_interrupted_extraction_leaves_no_partial_directory(server, tmp_path, monkeypatch):
    def extract(archive, name, *arguments, extract_member=zipfile.ZipFile.extract):
        if name.endswith("second"):
            raise KeyboardInterrupt
        return extract_member(archive, name, *arguments)

    with zipfile.ZipFile(buffer := io.BytesIO(server.archives[FIRST_ARCHIVE]), "a") as archive:
        archive.writestr("GTSRB/Final_Training/second", b"x")
    server.publish(FIRST_ARCHIVE, buffer.getvalue())
    monkeypatch.setattr(zipfile.ZipFile, "extract", extract)
    with pytest.raises(KeyboardInterrupt):
        download_files(server, tmp_path)
    assert not (tmp_path / "GTSRB").exists()
