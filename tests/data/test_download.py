"""Downloads, from a server on the loopback interface."""

import dataclasses
import hashlib
import http.server
import socket
import threading
import time

import pytest

from ocl_jax.data import catalog, download
from tests.data import miniatures as mini
from tests.data.miniatures import assert_split, load, refusal


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        server = self.server
        server.downloads += 1
        self.send_response(404 if server.fault == "absent" else 200)
        self.send_header("Content-Length", str(len(server.content)))
        self.end_headers()
        content = server.content[::-1] if server.fault == "altered" else server.content
        self.wfile.write(content[:100] if server.fault in ("cut", "silent") else content)
        if server.fault == "silent":
            server.finished.wait(10)

    def log_message(self, *_):
        pass


def point_cifar10_at(monkeypatch, port, content=b""):
    url = f"http://127.0.0.1:{port}/cifar-10-binary.tar.gz"
    downloads = (catalog.Download(url, hashlib.sha256(content).hexdigest()),)
    entry = dataclasses.replace(catalog.CATALOG["cifar10"], downloads=downloads)
    monkeypatch.setitem(catalog.CATALOG, "cifar10", entry)


@pytest.fixture
def server(data, monkeypatch):
    folder, images, labels = mini.cifar(data)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.train = mini.pack(folder, "gztar").read_bytes(), (images, labels)
        server.downloads, server.fault, server.finished = 0, None, threading.Event()
        point_cifar10_at(monkeypatch, server.server_port, server.content)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_a_set_downloads_once(server, cache_folder, capsys):
    for _ in range(2):
        assert_split(load("", "cifar10").train, *(part[:10] for part in server.train))
    assert server.downloads == 1
    assert "100%" in capsys.readouterr().err

    (archive,) = cache_folder.rglob("*.tar.gz")
    archive.write_bytes(b"damaged")
    leftover = mini.put(archive.with_name("tmp1234"), b"from a killed download")
    assert len(load("", "cifar10").train.labels) == 10
    assert server.downloads == 2
    assert not leftover.exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("absent", "404"), ("altered", "checksum"), ("cut", "broke"), ("silent", "silent")],
)
def test_a_failed_download_leaves_nothing(server, cache_folder, monkeypatch, fault, cause):
    server.fault = fault
    if fault == "silent":
        monkeypatch.setattr(download, "SILENCE_SECONDS", 0.2)
    message = refusal("", "cifar10")
    assert cause in message
    assert "--config.data.path" in message
    assert not list((cache_folder / "downloads/cifar10").iterdir())


@pytest.mark.parametrize("listens", [False, True])
def test_offline_says_quickly_how_to_supply_the_data(monkeypatch, listens):
    monkeypatch.setattr(download, "CONNECT_SECONDS", 0.2)
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        point_cifar10_at(monkeypatch, mute.getsockname()[1])
        start = time.monotonic()
        message = refusal("", "cifar10")
    assert time.monotonic() - start < 5
    assert "Cannot reach 127.0.0.1" in message
    assert "--config.data.path" in message


@pytest.mark.parametrize("name", ["stanford_cars", "imagenet32"])
def test_sets_without_an_open_download(name):
    assert f"{name} has no open download" in refusal("", name)
