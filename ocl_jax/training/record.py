"""What a run has measured so far, and where it stands."""

import dataclasses

from ocl_jax.metrics import Accuracies


@dataclasses.dataclass
class Record:
    """The part of a checkpoint that is not the method's state. Accuracies are in percent.

    Attributes:
        matrix: A row for each finished task, with an entry for each task learned by then.
        matrices: The same for each readout of a method with several, and for each attack. A row
            that was not measured is empty.
        cem_attack: See `add_attack`.
        task_steps: Steps taken in the task after those; None until it has begun.
        untrained: Each task's accuracy at initialisation.
        before_adaptation: Each task's accuracy before its `begin_task`.
        before_training: Each task's accuracy after its `begin_task`.
        after_one_batch: Each task's accuracy after its first step.
        task_figures: What each `begin_task` reported.
        open_space_risk: Measured after the last task.
        seconds: Time spent, by kind of work, over all the processes that the run took.
    """

    matrix: list[Accuracies] = dataclasses.field(default_factory=list)
    matrices: dict[str, list[Accuracies]] = dataclasses.field(default_factory=dict)
    cem_attack: dict[str, Accuracies] = dataclasses.field(default_factory=dict)
    task_steps: int | None = None
    untrained: Accuracies = dataclasses.field(default_factory=list)
    before_adaptation: Accuracies = dataclasses.field(default_factory=list)
    before_training: Accuracies = dataclasses.field(default_factory=list)
    after_one_batch: Accuracies = dataclasses.field(default_factory=list)
    task_figures: list[dict[str, float | None]] = dataclasses.field(default_factory=list)
    open_space_risk: float | None = None
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_row(self, name: str, row: Accuracies) -> None:
        """Puts `row` in a named matrix, level with the last row of `matrix`."""
        rows = self.matrices.setdefault(name, [])
        rows.extend([[] for _ in range(len(self.matrix) - 1 - len(rows))] + [row])

    def add_attack(self, readout: str, figures: dict[str, Accuracies]) -> None:
        """Keeps each stage of an adaptive attack, if the stored format has a field for it."""
        if hasattr(self, f"{readout}_attack"):
            setattr(self, f"{readout}_attack", figures)
