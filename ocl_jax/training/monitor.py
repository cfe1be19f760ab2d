"""Shows a run as it goes: a progress bar, and scalars for TensorBoard and the user's callback."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tqdm
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from ocl_jax.errors import UserError, describe

Callback = Callable[[int, dict[str, float]], object]


class Monitor:
    """Follows a run of `total_steps` from `step` on, in a work folder or none. Close it after."""

    def __init__(
        self,
        workdir: Path | None,
        step: int,
        total_steps: int,
        progress: bool,
        callback: Callback | None = None,
    ) -> None:
        self._first_step, self._events, self._callback = step, None, callback
        if workdir:
            (folder := workdir.absolute() / "tensorboard").mkdir(exist_ok=True)
            # `SummaryWriter` writes from a thread, where a full disk would give a traceback.
            self._events = EventsWriter(str(folder / "events"), f".{os.getpid()}")
        # Tells TensorBoard to drop what a killed process logged after its last checkpoint.
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))
        self._bar = tqdm.tqdm(
            total=total_steps,
            initial=step,
            unit="step",
            desc="compiling",
            disable=not progress,
            smoothing=0,  # The time left then allows for evaluation too.
            miniters=1,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=float("inf"),
            dynamic_ncols=True,
        )

    def steps(self, last_step: int, scalars: Mapping[str, np.ndarray], label: str) -> None:
        """Logs the values of the steps up to `last_step`."""
        count = len(scalars["loss"])
        for i in range(count):
            values = {f"train/{name}": float(array[i]) for name, array in scalars.items()}
            self.log(last_step - count + 1 + i, values)
        if last_step - count == self._first_step:
            self._bar.unpause()  # Keeps the compilation out of the estimate.
        self._bar.set_description(label, refresh=False)
        self._bar.set_postfix(loss=f"{scalars['loss'].mean():.3f}", refresh=False)
        self._bar.update(count)

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        """Logs the values that are defined."""
        known = {name: float(value) for name, value in values.items() if value is not None}
        entries = [Summary.Value(tag=name, simple_value=value) for name, value in known.items()]
        self._write(step, summary=Summary(value=entries))
        if self._callback and known:
            try:
                self._callback(step, known)
            except OSError as error:  # It would otherwise be blamed on the work folder.
                raise UserError(f"the callback failed: {describe(error)}") from error

    def close(self) -> None:
        """Ends the bar and the event file."""
        self._bar.close()
        if self._events:
            self._events.close()

    def _write(self, step: int, **content: object) -> None:
        if self._events:
            self._events.write_event(Event(wall_time=time.time(), step=step, **content))
            self._events.flush()
