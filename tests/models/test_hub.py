"""The real client, in a process of its own, against a hub on this machine."""

import hashlib
import itertools
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.numpy import save

from tests.models.samples import make_resnet_arrays

REPOSITORY_PATH = "/timm/resnet18.a1_in1k/resolve/"
WEIGHTS_FILE = save(make_resnet_arrays(base_width=8))
SCRIPT = """
import os, sys, time, types
from scratchnet.errors import InputError
from scratchnet.models import find_weights
from tests.support.narrow import patch_narrow_layers
patch_narrow_layers(types.SimpleNamespace(setattr=setattr))
time.sleep = lambda seconds: "ALLOW_RETRIES" in os.environ or sys.exit("unexpected retry")
try:
    print(find_weights("se-resnet18").origin)
except InputError as error:
    print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        actual = self.path.startswith(REPOSITORY_PATH) and self.path.endswith("/model.safetensors")
        status = next(self.server.statuses, 200) if actual else 404
        body = self.server.file if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "c" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.server.corrupt(self.do_HEAD()))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.statuses, server.file = [], iter(()), b""
        server.corrupt = bytes
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_find_weights(tmp_path):
    """Return a function that runs `SCRIPT` with an empty cache, against a listening socket."""

    def run(listener, **settings):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        overrides = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
        result = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=inherited | overrides | settings,
            capture_output=True, text=True, timeout=60, check=True, cwd=Path(__file__).parents[2],
        )  # fmt: skip
        (line,) = result.stdout.splitlines()
        return line, result.stderr

    return run


def assert_one_line_error(outcome, cause):
    line, stderr = outcome
    assert line.startswith("timm/resnet18.a1_in1k: ")
    assert cause in line
    assert line.endswith("--weights se-resnet18=FILE")
    assert not stderr


def test_weights_are_downloaded_once_and_then_need_no_network(hub, run_find_weights):
    hub.file = WEIGHTS_FILE
    assert run_find_weights(hub.socket)[0] == "timm/resnet18.a1_in1k"
    assert hub.requests
    hub.requests.clear()
    assert run_find_weights(hub.socket) == ("timm/resnet18.a1_in1k", "")
    assert not hub.requests


def test_a_damaged_download_is_refused_and_not_kept(hub, run_find_weights):
    hub.file, hub.corrupt = WEIGHTS_FILE, lambda body: body[:-4] + b"oops"
    assert "the download was damaged" in run_find_weights(hub.socket)[0]
    hub.corrupt = bytes
    assert run_find_weights(hub.socket)[0] == "timm/resnet18.a1_in1k"
    assert len(hub.requests) == 6


def test_a_hub_that_refuses_connections_gets_one_line_at_once(run_find_weights):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        assert_one_line_error(
            run_find_weights(closed), "can't be fetched from the Hugging Face hub"
        )


def test_an_unresponsive_hub_times_out(run_find_weights):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert_one_line_error(run_find_weights(silent, HF_HUB_ETAG_TIMEOUT="1"), "timed out")


def test_a_missing_file_is_reported_without_backoff(hub, run_find_weights):
    hub.statuses = itertools.repeat(404)
    assert_one_line_error(run_find_weights(hub.socket), "HTTP 404")


def test_a_persistent_server_error_is_reported_after_the_retries(hub, run_find_weights):
    hub.statuses = itertools.repeat(503)
    line, _ = run_find_weights(hub.socket, ALLOW_RETRIES="1")
    assert "HTTP 503" in line


def test_transient_errors_and_huge_timeouts_do_not_fail_the_download(hub, run_find_weights):
    hub.file = WEIGHTS_FILE
    # The ETag request, the download's own HEAD request, its GET request, and both again.
    hub.statuses = iter([429, 503, 429, 200, 503, 503, 200, 429, 503, 200, 200])
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], str(10**12))
    assert run_find_weights(hub.socket, ALLOW_RETRIES="1", **timeouts)[0] == "timm/resnet18.a1_in1k"
    assert next(hub.statuses, None) is None


def test_offline_nothing_is_sent_and_the_setting_is_named(hub, run_find_weights):
    assert_one_line_error(run_find_weights(hub.socket, HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")
    assert not hub.requests
