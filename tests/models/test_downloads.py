"""Weights from the hub. Every endpoint and proxy here is a mock on the loopback interface."""

import errno
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import constants, file_download
from safetensors.torch import save

from synth import SynthError
from synth.models import backbones
from synth.models.base import HUB_WEIGHTS
from tests.training.toys import write_toy_dataset

MODEL = "test_resnet.r160_in1k"
COMMIT = "a" * 40
PROXY_PASSWORD = "hunter2"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        if self.server.behaviour == "timeout":
            self.server.is_closing.wait(5)
            return
        self.send_response({"forbidden": 403, "proxy": 407}.get(self.server.behaviour, 200))
        self.send_header("Content-Length", str(len(self.server.content)))
        if self.server.behaviour != "login page":
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", '"0123abcd"')
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.server.behaviour == "ok":
            self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Return a mock hub, which the hub's client uses with an empty cache and no retry delay."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.behaviour, server.request_count = "ok", 0
        server.is_closing = threading.Event()
        server.content = save(timm.create_model("test_resnet").state_dict())
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 30)
        monkeypatch.setattr("time.sleep", lambda _: None)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()
    huggingface_hub.close_session()


def raise_full_disk(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("refused", "ConnectError"),
        ("forbidden", "403"),
        ("timeout", "Timeout"),
        ("proxy", "407"),
        ("login page", "Error"),
        ("truncated", "Error"),
        ("full disk", "hub is full"),
        ("overflow", "OverflowError"),
    ],
)
def test_create_with_failed_download_advises_weights_option(hub, monkeypatch, failure, cause):
    hub.behaviour = failure
    if failure == "refused":
        hub.shutdown()
        hub.socket.close()
    elif failure in ("timeout", "overflow"):
        timeout_s = 0.05 if failure == "timeout" else 1_500_000_000
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout_s)
        monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", timeout_s)
    elif failure == "proxy":
        monkeypatch.setenv("http_proxy", hub.url.replace("//", f"//user:{PROXY_PASSWORD}@"))
    elif failure == "full disk":
        monkeypatch.setattr(file_download, "http_get", raise_full_disk)
    with pytest.raises(SynthError, match=f"not be downloaded: .*{cause}.*--weights DIR") as raised:
        backbones.create_timm_model(MODEL, HUB_WEIGHTS)
    assert PROXY_PASSWORD not in str(raised.value)


def test_create_with_cached_weights_loads_them_without_request(hub):
    downloaded = backbones.create_timm_model(MODEL, HUB_WEIGHTS).state_dict()
    hub.request_count = 0
    cached = backbones.create_timm_model(MODEL, HUB_WEIGHTS).state_dict()
    assert hub.request_count == 0
    assert all(torch.equal(cached[name], downloaded[name]) for name in downloaded)


def test_create_with_corrupt_cache_names_file_to_delete(hub):
    hub.content = b"not weights"
    with pytest.raises(SynthError, match="--weights DIR"):
        backbones.create_timm_model(MODEL, HUB_WEIGHTS)
    with pytest.raises(SynthError, match=r"delete .*0123abcd"):
        backbones.create_timm_model(MODEL, HUB_WEIGHTS)


def test_train_with_cached_weights_opens_no_socket(hub, tmp_path):
    backbones.create_timm_model(MODEL, HUB_WEIGHTS)
    script = """if True:
        import os, sys
        def block_network(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
                print("network access:", event, arguments, flush=True)
                os._exit(3)
        sys.addaudithook(block_network)
        from synth.cli import main
        main()
    """
    options = f"--backbone {MODEL} --steps 1 --input 96x64 --crop 64 --batch 1 --workers 0"
    arguments = [write_toy_dataset(tmp_path / "toys"), "--out", tmp_path / "run", *options.split()]
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    result = subprocess.run(
        [sys.executable, "-c", script, "train", *arguments],
        env=os.environ | variables | {"HF_HUB_OFFLINE": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "run/model.onnx").is_file()
