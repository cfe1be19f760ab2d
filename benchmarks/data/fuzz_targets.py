"""The sound files that `fuzz.py` damages, each with the call that reads it."""

import contextlib
import functools
import io
import json
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from ocl_jax.data import load_dataset
from ocl_jax.data.files import File
from ocl_jax.data.readers import pickles, tfds
from ocl_jax.learner import Learner, labels, reviews
from tests.data import miniatures
from tests.data.miniatures import noise, put

Sample = tuple[Path, Callable[[], object]]

TESTS = Path(miniatures.__file__).resolve().parents[1]
TABLES = {
    "plain.csv": 'path,label,split\nimages/001.png,héron,train\n"images/002.png",7,train\n'
    "images/003.png,7,test\n",
    "ids.csv": "Birds;;\nid;heron;stork\n1;0;1\n2;1;0\n",
    "bare.tsv": "001.png\theron\n002.png\tstork\n",
    "predictions.csv": "path,label,score,unknown,checked\nimages/001.png,a,0.9,False,x\n"
    "images/002.png,b,0.1,True,\n",
    "metadata.jsonl": '{"file_name": "images/001.png", "label": 1}\n'
    '{"file_name": "images/002.png", "label": ["b"]}\n',
    "studio.json": json.dumps([{"image": "/data/upload/1/0123abcd-001.png", "choice": "a"}]),
}


def _loading(path: Path, name: str = "custom") -> Callable[[], object]:
    return functools.partial(load_dataset, name, str(path))


def cifar(root: Path) -> Iterator[Sample]:
    """Both versions of both sets."""
    for classes in (10, 100):
        for binary in (True, False):
            folder, _, _ = miniatures.cifar(root, classes, binary)
            for path in sorted(folder.iterdir()):
                if not path.name.startswith("data_batch") or "1" in path.name:
                    yield path, _loading(folder, f"cifar{classes}")


def unpickler(root: Path) -> Iterator[Sample]:
    """A batch in each protocol, with few pixels so that most damage hits an opcode."""
    batch = {"data": noise(1, 2).reshape(1, -1), b"labels": [noise(1)[0, 0, 0, 0], 1], "x": "é"}
    for protocol in range(6):
        path = put(root / f"batch{protocol}", pickle.dumps(batch, protocol))
        yield path, functools.partial(pickles.read_pickle, File.at(path))


def tiny_imagenet(root: Path) -> Iterator[Sample]:
    """The list of classes and the validation labels."""
    wnids, (image,) = [f"n{number:08}" for number in range(200)], noise(1, 64)
    put(root / f"train/{wnids[3]}/images/0.JPEG", image)
    for number in range(2):
        put(root / f"val/images/val_{number}.JPEG", image)
    lines = "".join(f"val_{n}.JPEG\t{wnids[n]}\t0\t0\t9\t9\n" for n in range(2))
    for name, text in (("wnids.txt", "\n".join(wnids)), ("val/val_annotations.txt", lines)):
        yield put(root / name, text), _loading(root, "tiny_imagenet")


def tfrecord(root: Path) -> Iterator[Sample]:
    """A prepared folder's shard, and the files that describe it."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboardX.record_writer import RecordWriter

    with tfds.library() as library:

        class Shapes(library.core.GeneratorBasedBuilder):
            VERSION = library.core.Version("1.0.0")

            def _info(self) -> object:
                kinds = library.features
                features = {"image": kinds.Image(), "label": kinds.ClassLabel(num_classes=2)}
                return library.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

            def _split_generators(self, _: object) -> object:
                return {"train": self._generate_examples()}

            def _generate_examples(self) -> Iterator[object]:
                for label, image in enumerate(noise(2)):
                    yield label, {"image": Image.fromarray(image), "label": label}

        builder = Shapes(data_dir=root)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            builder.download_and_prepare(file_format="array_record")
    folder = Path(builder.data_dir)
    (packed,) = folder.glob("*.array_record-*")  # Writing TFRecords would need TensorFlow.
    shard = Path(str(packed).replace(".array_record-", ".tfrecord-"))
    writer = RecordWriter(str(shard))
    for record in ArrayRecordReader(str(packed)).read_all():
        writer.write(record)
    writer.close()
    packed.unlink()
    info = folder / "dataset_info.json"
    put(info, info.read_text().replace("array_record", "tfrecord"))
    for path in (shard, shard, info, folder / "features.json"):
        yield path, _loading(folder)


def tables(root: Path) -> Iterator[Sample]:
    """Each kind of label table, as a run reads it and as an update does."""
    contents = TABLES | {"labels.xlsx": (TESTS / "data/real/labels.xlsx").read_bytes()}
    for name, content in contents.items():
        folder = root / Path(name).stem
        miniatures.write_images(folder, [f"images/{number:03}.png" for number in range(1, 6)])
        table = put(folder / name, content)
        is_found = name not in ("predictions.csv", "studio.json")
        yield table, _loading(folder if is_found else table)
        yield table, functools.partial(labels.read, table, root / "model")
    row = f"1.png,a,{'0' * 32},2026-01-01T10:00:00Z"
    table = put(root / "review/labels.csv", f"path,label,id,saved\n{row}\n")
    yield table, functools.partial(reviews.read, table)


def stored_json(root: Path) -> Iterator[Sample]:
    """The first release's `results.json`, `run.json` and `model.json`, which have no checksum."""
    from ocl_jax.cli import report, update
    from ocl_jax.configuration import config
    from ocl_jax.training import workdir

    def quietly(verb: Callable[[list[str]], object], *arguments: object) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            verb(list(map(str, arguments)))

    shutil.copytree(TESTS / "released/v1", root)
    run, model = root / "finished", root / "model"
    yield run / "results.json", lambda: quietly(report.main, run)
    yield run / "results.json", lambda: workdir.read_results(run)
    yield run / "run.json", lambda: config.portable(workdir.identity(run)["config"])
    yield model / "model.json", lambda: quietly(update.main, model, "--history")
    yield model / "model.json", lambda: Learner(model)._model()


TARGETS = {
    target.__name__: target
    for target in (cifar, unpickler, tiny_imagenet, tfrecord, tables, stored_json)
}
