"""Which of a node's GPUs belong to this task of `srun`."""

import os
import re


def own_gpus() -> list[int] | None:
    """Returns this task's places among the visible GPUs; [] for all; None to leave it to JAX.

    JAX on its own gives a task one GPU if it detects Slurm, and otherwise all of them.
    """
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE")
    if not layout or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks, place = _tasks_on_node(layout), int(os.environ.get("SLURM_LOCALID", 0))
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # This Slurm does not manage GPUs.
        return [] if tasks == 1 else [place]
    visible = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    if tasks == 1 or visible < tasks or _is_bound():
        return []
    share = visible // tasks
    return list(range(place * share, (place + 1) * share))


def _tasks_on_node(layout: str) -> int:
    """Returns this node's number of tasks from Slurm's notation, in which 2(x3),1 is 2, 2, 2, 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0))]


def _is_bound() -> bool:
    """Whether Slurm shows each task only its own GPUs, as `--gpus-per-task` does by default."""
    binding = os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_TRES_BIND", "")
    if binding:
        return not binding.endswith("none")
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
