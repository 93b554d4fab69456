"""Exclusive, transactional writes to a run directory, which never contains files of two runs at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import keras

from agriseg_tf.errors import UsageError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.output_directory import OutputDirectory
from agriseg_tf.models.loading import MODEL_FILE, SAMPLES_DIRECTORY
from agriseg_tf.training.run_directory import (
    FRAMES_FILE,
    HISTORY_FILE,
    LAST_FILE,
    SETTINGS_FILE,
    RunFolder,
    RunHistory,
)

# A transaction removes the model first and adds it last, so it is never beside another run's settings.
_RUN_FILES = MODEL_FILE, LAST_FILE, SETTINGS_FILE, HISTORY_FILE, FRAMES_FILE, SAMPLES_DIRECTORY


class RunWriter:
    """Writes a run. An earlier run in the directory stays intact until the new one has a checkpoint.

    Args:
        output: The locked output directory.
        resume: Whether the run in the directory continues.
        replaces: Other outputs that are replaced together with an earlier run, such as its report.

    Raises:
        UsageError: If the run would replace a file that it may not.
    """

    def __init__(
        self, output: OutputDirectory, *, resume: bool = False, replaces: tuple[str, ...] = ()
    ) -> None:
        self.output, self.run, self._resume = output, RunFolder(output.path), resume
        self._pending_start: Callable[[RunFolder], None] | None = None
        if resume:
            self._check_resumable()
            return
        # TensorBoard names its own files, and a killed process cannot record them.
        event_files = (
            list(self.run.logs.glob("*/events.out.tfevents.*")) if output.owns_file(SETTINGS_FILE) else []
        )
        output.adopt_files(event_files)
        self._names = [
            *_RUN_FILES,
            *replaces,
            *(path.relative_to(output.path).as_posix() for path in event_files),
        ]
        can_resume = output.command == "train" and output.owns_file(SETTINGS_FILE)
        advice = "Pass `resume=True` to continue, choose" if can_resume else "Choose"
        output.check_exclusive(*self._names, advice=f"{advice} another directory")

    def start_run(self, write_initial_files: Callable[[RunFolder], None]) -> None:
        """Call `write_initial_files` now, or with the first checkpoint if an earlier run has a model here."""
        if self._resume:
            if not self._has_manifest:
                # Release 0.1.0 wrote no manifest. By now the settings and the data digest have identified the run.
                self.output.adopt_files(
                    path for name in _RUN_FILES if (path := self.run.path / name).is_file()
                )
            with self.output.update_in_place(SETTINGS_FILE, FRAMES_FILE):
                write_initial_files(self.run)
        elif self.run.best.exists():
            self._pending_start = write_initial_files
        else:
            with self.output.replace_atomically(*self._names) as staging_directory:
                write_initial_files(RunFolder(staging_directory))

    def record_epoch(self, history: RunHistory, model: keras.Model | None) -> None:
        """Write `history`, and a checkpoint of `model` unless it is None."""
        with self._open_transaction(HISTORY_FILE, *(MODEL_FILE, LAST_FILE) * (model is not None)) as run:
            run.write_history(history)
            if model is not None:
                run.save_checkpoint(model, is_best=history.best == len(history.epochs))

    def promote_last_checkpoint(self, epoch: int) -> None:
        """Make the last checkpoint, that of `epoch`, the best model."""
        # The model is written first, so resuming after a kill between the two writes repeats the selection.
        with self._open_transaction(MODEL_FILE, HISTORY_FILE) as run:
            run.copy_to_best(run.last)
            run.write_history(replace(run.read_history(), best=epoch))

    def replace_best(self, model: keras.Model, *, is_last: bool) -> None:
        """Save `model` as the best model, and as the last checkpoint too if `is_last`."""
        with self._open_transaction(MODEL_FILE, LAST_FILE) as run:
            if is_last:
                run.save_checkpoint(model, is_best=True)
            else:
                with write_atomically(run.best) as temporary_path:
                    model.save(temporary_path)

    def _check_resumable(self) -> None:
        self._has_manifest = any(map(self.output.lists_file, _RUN_FILES))
        for name in (MODEL_FILE, LAST_FILE) if self._has_manifest else ():
            if (self.run.path / name).exists() and not self.output.owns_file(name):
                raise UsageError(
                    f"{self.run.path / name} differs from what {self.output.command} wrote, and resuming would "
                    f"replace it. Move it away, or train into another directory with `init={self.run.path}`."
                )

    @contextmanager
    def _open_transaction(self, *names: str) -> Iterator[RunFolder]:
        if self._pending_start:
            with self.output.replace_atomically(*self._names) as staging_directory:
                self._pending_start(RunFolder(staging_directory))
                yield RunFolder(staging_directory)
            self._pending_start = None
        else:
            with self.output.update_in_place(*names):
                yield self.run
