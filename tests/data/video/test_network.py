"""Dropped downloads and TLS, against servers on loopback."""

import contextlib
import io
import itertools
import re
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from scratchnet.data.video import open_video
from scratchnet.errors import InputError
from tests.support.clips import (
    make_file_response,
    read_frame_index,
    serve_responses,
    write_numbered_video,
)

from scratchnet.data.video import demuxer  # isort: skip

FRAME_COUNT = 100


@pytest.fixture(autouse=True)
def _retry_without_delay(monkeypatch):
    monkeypatch.setattr(demuxer, "RETRY_DELAYS", (0, 0))


def serve_ranges(content, starts):
    """Each response is cut off after 40% of `content`. Its start is appended to `starts`."""

    def respond(request):
        starts.append(start := int(re.search(r"\d+", request.headers["Range"])[0]))
        request.send_response(206)
        request.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        request.send_header("Content-Length", len(content) - start)
        request.end_headers()
        request.wfile.write(content[start : start + len(content) * 4 // 10])

    return itertools.repeat(respond, 30)


def assert_complete(frames):
    frames = [*frames]
    assert [frame.time for frame in frames] == pytest.approx([n / 10 for n in range(FRAME_COUNT)])
    assert [*map(read_frame_index, frames)] == pytest.approx(range(FRAME_COUNT), abs=1.5)


@pytest.mark.parametrize("format_name", ["matroska", "mpegts", "avi"])
@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_dropped_download_resumes(format_name, takes_ranges):
    content, starts = (
        write_numbered_video(io.BytesIO(), FRAME_COUNT, format_name=format_name).getvalue(),
        [],
    )
    restarts = [make_file_response(content, fraction) for fraction in (0.5, 0.8, 1)]
    with serve_responses(*(serve_ranges(content, starts) if takes_ranges else restarts)) as host:
        assert_complete(open_video(f"http://{host}/").frames)
    assert any(starts) == takes_ranges


def test_a_download_that_never_resumes_ends_in_a_gap():
    content = write_numbered_video(io.BytesIO(), FRAME_COUNT, format_name="matroska").getvalue()
    with serve_responses(make_file_response(content, 0.5)) as host:
        *frames, last = open_video(f"http://{host}/").frames
    assert (
        40 < len(frames) < 60 and not last.load_image and last.time == pytest.approx(10, abs=0.11)
    )


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory with ca.pem, camera.pem that it signed, and self-signed.pem, with their keys."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl program")
    directory = tmp_path_factory.mktemp("certificates")
    address = "-addext subjectAltName=IP:127.0.0.1"
    for name, options in {
        "ca": "-addext keyUsage=keyCertSign",
        "camera": f"{address} -CA ca.pem -CAkey ca.key",
        "self-signed": address,
    }.items():
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


def create_server_context(certificates, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / f"{name}.pem", certificates / f"{name}.key")
    return context


@pytest.mark.parametrize("name", ["a.mkv", "a.m3u8"])
@pytest.mark.parametrize("certificate", ["camera", "self-signed"])
def test_https_is_verified_against_ssl_cert_file(
    certificates, tmp_path, monkeypatch, name, certificate
):
    options = {"hls_list_size": "0"} if name == "a.m3u8" else None
    write_numbered_video(str(tmp_path / name), FRAME_COUNT, options=options)
    responses = itertools.repeat(
        lambda request: make_file_response((tmp_path / request.path[1:]).read_bytes())(request), 50
    )
    with serve_responses(
        *responses, tls_context=create_server_context(certificates, certificate)
    ) as host:
        address = f"https://admin:hunter2@{host}/{name}"
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        with pytest.raises(InputError, match=r"certificate.*SSL_CERT_FILE") as raised:
            open_video(address)
        assert "hunter2" not in str(raised.value) and raised.value.__context__ is None

        trusted = "ca.pem" if certificate == "camera" else "self-signed.pem"
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / trusted))
        assert_complete(open_video(address).frames)
        with pytest.raises(InputError, match="certificate"):  # which names another host
            open_video(address.replace("127.0.0.1", "localhost"))

        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.setenv(demuxer.VERIFY_VARIABLE, "0")
        assert_complete(open_video(address).frames)


@pytest.mark.parametrize(("trusted", "cause"), [("ca", "401"), ("self-signed", "certificate")])
def test_rtsps_is_verified_against_ssl_cert_file(certificates, monkeypatch, trusted, cause):
    def refuse_login(listener):
        context = create_server_context(certificates, "camera")
        with (
            contextlib.suppress(OSError),
            context.wrap_socket(listener.accept()[0], server_side=True) as client,
        ):
            while sequence := re.search(rb"CSeq: \d+", client.recv(4096)):
                client.sendall(b"RTSP/1.0 401 Unauthorized\r\n%s\r\n\r\n" % sequence[0])

    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / f"{trusted}.pem"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse_login, args=[listener], daemon=True).start()
        with pytest.raises(InputError, match=cause):
            open_video(f"rtsps://127.0.0.1:{listener.getsockname()[1]}/live")
