"""Writes an evaluation as a table and a confusion plot."""

from pathlib import Path

from ocl_jax.learner.evaluation import Evaluation
from ocl_jax.learner.writing import csv_files, destinations

TABLE, PLOT = "classes.csv", "confusion.png"


def check_place(out: Path) -> None:
    """Refuses a folder that holds anything but an earlier evaluation."""
    destinations.replaceable(out, PLOT, TABLE)


def save(evaluation: Evaluation, out: Path) -> None:
    """Fills `out`."""
    from ocl_jax.reporting import run_plots  # Slow to load, and every verb imports this module.

    header = "class", "images", "accuracy", "mistaken_for"
    with destinations.replacing(out, PLOT, TABLE) as scratch:
        with csv_files.writing(scratch / TABLE, header, for_spreadsheet=True) as write:
            for name, images, accuracy, other in evaluation.table():
                write([name, images, round(accuracy, 2), other])
        title = f"Accuracy {evaluation.accuracy:.1f}%"
        accuracies = [*map(evaluation.class_accuracy.get, evaluation.classes)]
        run_plots.draw_confusion(
            evaluation.confusion, evaluation.classes, accuracies, title, scratch / PLOT
        )
