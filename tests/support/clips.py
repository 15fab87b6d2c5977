"""Videos that tests write and read, and a camera that serves one on loopback."""

import contextlib
import http.server
import io
import itertools
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av", reason="needs PyAV: pip install '.[video]'")


def write_video(
    target, timed_images, codec="libx264", format_name=None, prepare=None, options=None
):
    """Write pairs of seconds and an image to `target`. `prepare` is called with the stream."""
    with av.open(target, "w", format_name, container_options=options or {}) as container:
        stream = None
        for seconds, image in timed_images:
            if not stream:
                quality = {"crf": "8", "preset": "ultrafast", "g": "10"}
                stream = container.add_stream(
                    codec, 50 if "mpeg1" in codec else 10, quality if codec == "libx264" else {}
                )
                stream.cctx.width, stream.cctx.height = image.size
                stream.cctx.time_base = Fraction(1, 1000 if codec == "libx264" else 50)
                stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
                if max(image.size) > 576:  # else it would be read as BT.709
                    stream.cctx.colorspace = 6
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_image(image)
            frame.time_base = stream.cctx.time_base
            frame.pts = round(seconds / float(frame.time_base))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target


def write_numbered_video(
    target, count, codec="libx264", format_name=None, options=None, **codec_options
):
    """Write 10 frames a second, each of noise with its index as the gray level of its top half."""
    noise = np.random.default_rng(0).integers(96, 160, (count, 32, 32), np.uint8)
    with av.open(target, "w", format_name, container_options=options or {}) as container:
        stream = container.add_stream(codec, 10, {"g": "10", "qmax": "8"} | codec_options)
        stream.cctx.width = stream.cctx.height = 32
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for index, pixels in enumerate(noise):
            pixels[:16] = 2 * index
            frame = av.VideoFrame.from_image(Image.fromarray(pixels).convert("RGB"))
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target


def read_frame_index(frame):
    """Return the index that `write_numbered_video` drew in `frame`."""
    return np.asarray(frame.load_image())[:12].mean() / 2


def read_video(path):
    """Return the time in seconds and the image of each frame, decoded by PyAV alone."""
    with av.open(path) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]


class CameraHandler(http.server.BaseHTTPRequestHandler):
    """Each request is answered by the next of the server's `responses`, and then by 503."""

    def do_GET(self):
        with contextlib.suppress(OSError):
            next(self.server.responses, make_error_response(503))(self)

    def log_message(self, *_):
        pass


def make_error_response(status):
    return lambda request: request.send_error(status)


def make_file_response(content, fraction=1):
    """Return a response that declares all of `content`, and sends `fraction` of it."""

    def respond(request):
        request.send_response(200)
        request.send_header("Content-Length", len(content))
        request.end_headers()
        request.wfile.write(content[: round(fraction * len(content))])

    return respond


def make_stream_response(timed_images, speed=1.0, silent_seconds=0):
    """Return a response that streams MPEG-TS at `speed` times real time, and then drops."""
    content = write_video(io.BytesIO(), frames := [*timed_images], format_name="mpegts").getvalue()

    def respond(request):
        request.send_response(200)
        request.end_headers()
        for chunk in itertools.batched(content, len(content) // 20 + 1):
            request.wfile.write(bytes(chunk))
            time.sleep(frames[-1][0] / 20 / speed)
        time.sleep(silent_seconds)

    return respond


class Host(str):
    """A host and port, with `set_responses(*responses)` to replace the remaining responses."""


@contextlib.contextmanager
def serve_responses(*responses, tls_context=None):
    """Serve one of `responses` to each request, on loopback. Yield the host and port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.responses = iter(responses)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            host = Host(f"127.0.0.1:{server.server_port}")
            host.set_responses = lambda *others: setattr(server, "responses", iter(others))
            yield host
        finally:
            server.shutdown()
