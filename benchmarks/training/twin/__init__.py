"""Our methods in PyTorch, as a careful engineer would write them for speed.

Channels-last tensors, one forward pass a step, batched augmentation, norms folded into the
convolutions for inference, and no host reads inside a step.
"""

from benchmarks.training.twin import offline, online, plus, run

__all__ = ["offline", "online", "plus", "run"]
