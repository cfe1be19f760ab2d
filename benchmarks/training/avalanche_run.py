"""Avalanche's ER, ER-ACE or DER++ on a stream that `against_avalanche.py` saved. Prints JSON.

It runs in Avalanche's own environment, and imports nothing of ours.
"""

import functools
import json
import sys
import time

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SlimResNet18
from avalanche.training import DER, ER_ACE, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer


def dataset(images: np.ndarray, labels: np.ndarray) -> AvalancheDataset:
    """Holds the images as floats, so that no transform runs during training."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    tensors = torch.utils.data.TensorDataset(pixels, torch.from_numpy(labels).long())
    attributes = [
        DataAttribute(labels.tolist(), "targets"),
        DataAttribute([0] * len(labels), "targets_task_labels", use_in_getitem=True),
    ]
    return AvalancheDataset([tensors], data_attributes=attributes)


def make_strategy(options: dict) -> Naive | ER_ACE | DER:
    """The strategy with our method's settings."""
    name, size, replayed = options["name"], options["memory_size"], options["replay_size"]
    model = SlimResNet18(options["classes"]).to(memory_format=torch.channels_last)
    # Its ER-ACE takes the mean of the two terms, where the authors' and ours take their sum.
    rate = options["learning_rate"] * (2 if name == "er_ace" else 1)
    shared = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), rate),
        "criterion": torch.nn.CrossEntropyLoss(),
        "train_mb_size": options["batch_size"],
        "eval_mb_size": 50,
        "evaluator": EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    }
    if name == "er_ace":
        return ER_ACE(mem_size=size, batch_size_mem=replayed, **shared)
    if name == "der":
        weights = {"alpha": options["logit_weight"], "beta": options["label_weight"]}
        return DER(mem_size=size, batch_size_mem=replayed, **weights, **shared)
    reservoir = ReservoirSamplingBuffer(size)
    replay = ReplayPlugin(size, options["batch_size"], replayed, storage_policy=reservoir)
    return Naive(plugins=[replay], **shared)


def main(path: str) -> None:
    """Learns each task in one pass, and then scores the tasks so far."""
    started, stream = time.perf_counter(), np.load(path)
    options = json.loads(str(stream["options"]))
    torch.manual_seed(options["seed"])
    tasks, batch = range(options["tasks"]), options["batch_size"]
    parts = {
        part: [dataset(stream[f"{part}_images{i}"], stream[f"{part}_labels{i}"]) for i in tasks]
        for part in ("train", "test")
    }
    benchmark = benchmark_from_datasets(**parts)
    strategy = make_strategy(options)
    evaluate, tests = functools.partial(strategy.eval, num_workers=0), benchmark.test_stream
    # Ours also scores the untrained model, each task before and after one batch, and novel images.
    more = evaluate if options["same_evaluations"] else lambda _: None
    more(tests)
    for index, task in enumerate(benchmark.train_stream):
        batches = list(split_online_stream([task], batch, seed=options["seed"]))
        for part in (batches[:1], batches[1:]):
            more(tests[index])
            strategy.train(part, num_workers=0)
        scores = dict(evaluate(tests[: index + 1]))
    novel = dataset(stream["novel_images"], np.zeros(len(stream["novel_images"]), int))
    more(benchmark_from_datasets(test=[novel]).test_stream)
    (accuracy,) = (value for name, value in scores.items() if "eval_phase" in name)
    print(json.dumps({"accuracy": 100 * accuracy, "seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(sys.argv[1])
