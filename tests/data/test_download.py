"""Downloads, from a server on the loopback interface."""

import dataclasses
import hashlib
import http.server
import itertools
import os
import socket
import struct
import threading
import time

import pytest

from ocl_jax.data import catalog, download, transfer
from tests.data import miniatures as mini
from tests.data.miniatures import assert_split, load, refusal

PIECE = 1000


class Handler(http.server.BaseHTTPRequestHandler):
    """Redirects twice, and then serves ranges. Each request for the file takes the next fault."""

    def do_HEAD(self):
        if self.server.head_resets:
            self.server.head_resets -= 1
            return self.reset()
        return self.send_error(405)

    def do_GET(self):
        server = self.server
        if self.path.count("/moved") < 2:
            return self.answer(301, Location="/moved" + self.path, Content_Length=0)
        fault, asked = next(server.faults, None), self.headers.get("Range", "bytes=0-")
        server.starts.append(int(asked.removeprefix("bytes=").removesuffix("-")))
        content = server.content[::-1] if fault == "altered" else server.content
        start = server.starts[-1] if server.ranges else 0
        if isinstance(fault, int) or start >= len(content):
            return self.send_error(fault or 416)
        if fault == "reset at once":
            return self.reset()
        headers = (
            {} if fault == "cut without a length" else {"Content_Length": len(content) - start}
        )
        if start:
            headers["Content_Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.answer(206 if start else 200, **headers)
        end = None if fault in (None, "altered") else start + PIECE
        self.wfile.write(content[start:end])
        if fault == "silent":
            server.finished.wait(10)
        return self.reset() if fault == "reset" else None

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())

    def log_message(self, *_):
        pass


def point_cifar10_at(monkeypatch, port, content=b""):
    url = f"http://127.0.0.1:{port}/cifar-10-binary.tar.gz"
    (official,) = catalog.CATALOG["cifar10"].downloads
    digest = hashlib.sha256(content).hexdigest()
    downloads = (dataclasses.replace(official, url=url, sha256=digest),)
    entry = dataclasses.replace(catalog.CATALOG["cifar10"], downloads=downloads)
    monkeypatch.setitem(catalog.CATALOG, "cifar10", entry)


@pytest.fixture
def server(data, monkeypatch):
    folder, images, labels = mini.cifar(data)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.train = mini.pack(folder, "gztar").read_bytes(), (images, labels)
        server.starts, server.faults, server.finished = [], iter(()), threading.Event()
        server.ranges, server.head_resets = True, 0
        monkeypatch.setattr(transfer, "FIRST_PAUSE_SECONDS", 0)
        point_cifar10_at(monkeypatch, server.server_port, server.content)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_a_set_downloads_once(server, cache_folder, capsys, caplog):
    for _ in range(2):
        assert_split(load("", "cifar10").train, *(part[:10] for part in server.train))
    assert server.starts == [0]
    assert "100%" in capsys.readouterr().err

    (archive,) = cache_folder.rglob("*.tar.gz")
    archive.write_bytes(b"damaged")
    assert len(load("", "cifar10").train.labels) == 10
    assert server.starts == [0, 0] and f"{archive} is damaged" in caplog.text


def assert_downloads(server):
    folder = download.fetch("cifar10", catalog.CATALOG["cifar10"].downloads)
    assert [path.read_bytes() for path in folder.iterdir()] == [server.content]


@pytest.mark.parametrize("fault", ["cut", "reset", "silent", "cut without a length"])
def test_a_download_goes_on_after_each_break(server, monkeypatch, fault):
    breaks = 1 if fault == "silent" else 2 * transfer.ATTEMPTS
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5 if fault == "silent" else 30)
    server.faults = iter([fault] * breaks)
    assert_downloads(server)
    assert server.starts == [PIECE * n for n in range(breaks + 1)]


def test_passing_refusals_are_waited_out(server):
    server.head_resets, server.faults = 2, iter([503, "reset at once", "cut", 429, 502])
    assert_downloads(server)
    assert server.starts == [0, 0, 0, PIECE, PIECE, PIECE]


@pytest.mark.parametrize("ranges", [True, False])
def test_the_next_command_continues_a_failed_download(server, ranges):
    server.ranges = ranges
    server.faults = itertools.chain(["cut"], itertools.repeat("reset at once" if ranges else "cut"))
    message = refusal("", "cifar10")
    assert "the connection broke or went silent; the same command goes on from" in message
    assert "hf download uoft-cs/cifar10 --repo-type dataset" in message
    assert len(server.starts) == 1 + transfer.ATTEMPTS
    assert not download.is_present("cifar10", catalog.CATALOG["cifar10"].downloads)
    server.starts, server.faults = [], iter(())
    assert_downloads(server)
    assert server.starts == [PIECE]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("left", ["whole", "wrong", "too long"])
def test_whatever_a_killed_download_left_does_no_harm(server, cache_folder, ranges, left):
    server.ranges = ranges
    content = {"whole": server.content, "wrong": b"wrong", "too long": server.content + b"x"}[left]
    mini.put(cache_folder / "downloads/cifar10/.cifar-10-binary.tar.gz.partial", content)
    assert_downloads(server)


@pytest.mark.parametrize(("fault", "cause"), [(404, "404"), ("altered", "checksum")])
def test_a_wrong_answer_is_not_asked_for_again_and_leaves_nothing(
    server, cache_folder, fault, cause
):
    server.faults = itertools.repeat(fault)
    message = refusal("", "cifar10")
    assert cause in message
    assert "--config.data.path" in message
    assert server.starts == [0]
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
