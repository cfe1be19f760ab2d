import errno
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from ocl_jax.data import cache
from ocl_jax.data.readers import layouts, npz
from tests.data import miniatures as mini
from tests.data.miniatures import assert_split, class_folders, load, noise, put, refusal


def test_images_are_decoded_once_and_mapped_read_only(data, monkeypatch):
    images = class_folders(data)
    load(data)
    monkeypatch.setattr(layouts, "read", None)
    dataset = load(data)
    assert isinstance(dataset.train.images, np.memmap)
    assert not dataset.train.images.flags.writeable
    assert_split(dataset.train, images, [0, 1])


def test_a_changed_source_is_noticed_and_earlier_arrays_stay_valid(data):
    images = noise(2)
    path = put(data / "a/0.bmp", mini.encode(images[0], "BMP"))
    before, status = load(data, need_labels=False), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        put(path, mini.encode(images[1], "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_split(load(data, need_labels=False).train, images[1:], [-1])
    assert_split(before.train, images[:1], [-1])


def test_any_damage_to_an_entry_is_repaired(data, cache_folder):
    images = class_folders(data)
    original = load(data)
    (entry,) = cache_folder.rglob("*.bin")
    good = entry.read_bytes()
    flips = (0, images.size, good.index(b'"a"') + 1, len(good) - 12, len(good) - 5, len(good) - 1)
    flipped = [good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :] for at in flips]
    for content in (b"", good[:-20], good + b"x", *flipped):
        entry.unlink()
        entry.write_bytes(content)
        assert load(data).fingerprint == original.fingerprint
        assert entry.read_bytes() == good


def test_the_fingerprint_depends_on_content_only(data, tmp_path):
    images = class_folders(data)
    fingerprint = load(data).fingerprint
    assert load(shutil.copytree(data, tmp_path / "moved")).fingerprint == fingerprint

    def of(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return load(tmp_path / "set.npz").fingerprint

    assert of(x=images, y=[0, 1]) == fingerprint
    others = {
        of(x=images, y=[1, 0]),
        of(x=images ^ 1, y=[0, 1]),
        of(x=images.reshape(2, 2, 8, 3), y=[0, 1]),
        of(x=images[:1], y=[0], x_test=images[1:], y_test=[1]),
        load(data, image_size=2).fingerprint,
    }
    assert len(others - {fingerprint}) == 5


def test_a_full_disk_gives_one_line_and_leaves_nothing(data, cache_folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class_folders(data)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "the disk is full; set OCL_JAX_CACHE" in refusal(data)
    archive = mini.pack(data, "gztar")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", full)
        assert "the disk is full" in refusal(archive)
    assert {path.suffix for path in cache_folder.glob("*/*")} <= {".lock"}
    assert len(load(archive).train.labels) == 2


def test_an_unusable_cache_folder(data, tmp_path, monkeypatch):
    class_folders(data)
    monkeypatch.setenv("OCL_JAX_CACHE", str(put(tmp_path / "file", b"") / "cache"))
    assert "Cannot write to the cache" in refusal(data)
    assert len(load("", "digits").class_names) == 10


def test_the_cache_may_lie_inside_the_data(data, monkeypatch):
    class_folders(data)
    monkeypatch.setenv("OCL_JAX_CACHE", str(data / "cache"))
    load(data)
    monkeypatch.setattr(layouts, "read", None)
    assert load(data).class_names == ("a", "b")


def test_the_default_folder(monkeypatch):
    monkeypatch.delenv("OCL_JAX_CACHE")
    assert "ocl_jax" in cache.cache_dir().parts


WORKER = """
import os, sys, time
from ocl_jax.data.load import load_dataset
from ocl_jax.data.readers import layouts

def read(*arguments, original=layouts.read):
    print("decoding", flush=True)
    time.sleep(0.5)
    return original(*arguments)

layouts.read = read
if sys.argv[2] == "dies":
    os.fsync = lambda _: os._exit(9)
print("ready", flush=True)
sys.stdin.read()
print(load_dataset("custom", sys.argv[1]).fingerprint)
"""


def run_together(data, *fates):
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(data), fate],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for fate in fates
    ]
    assert all(worker.stdout.readline() == "ready\n" for worker in workers)
    for worker in workers:
        worker.stdin.close()
    lines = []
    for worker in workers:
        with worker:
            lines += worker.stdout.read().split()
    return sorted(lines)


@pytest.mark.slow
def test_after_a_killed_writer_two_processes_decode_once(data, cache_folder):
    class_folders(data)
    assert run_together(data, "dies") == ["decoding"]
    assert not list(cache_folder.rglob("*.bin"))
    lines = run_together(data, "lives", "lives")
    assert lines == sorted(["decoding", *[load(data).fingerprint] * 2])
    assert not list(cache_folder.rglob("*.partial"))


def test_a_large_set_is_streamed(data, monkeypatch):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 1 << 18)
    images = np.zeros((8000, 32, 32, 3), np.uint8)
    np.savez(data / "set.npz", x=images, y=np.zeros(len(images), int))
    tracemalloc.start()
    try:
        load(data)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 5
    finally:
        tracemalloc.stop()


def test_the_native_size_shares_one_entry(data, cache_folder):
    mini.cifar(data)
    assert load(data, "cifar10").fingerprint == load(data, "cifar10", image_size=32).fingerprint
    assert len(list(cache_folder.rglob("*.bin"))) == 1
