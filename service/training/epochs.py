"""Where a run stands in its epochs, so that one that is resumed learns each row as often as an unbroken one."""

from onnstream.model.state import State
from onnstream.stream.files.source import FileSource
from onnstream.stream.history import History


class Epochs:
    """The history follows the first epoch. Until the last has ended, it also says how far the present one has read."""

    def __init__(self, count: int, history: History) -> None:
        self._count, saved = count, history.epochs
        self._loaded = self._first = self.history = history.with_epochs(None)
        self._stopped_in, self._reached, self._start = 0, self._loaded, self._loaded
        self.is_resumed = False  # from a stop
        if saved and saved.values["count"] == count:
            self.is_resumed = True
            self._stopped_in = saved.values["epoch"]
            self._reached, self._start = (self._loaded.with_marks(saved.arrays[key]) for key in ("reached", "start"))
        self._is_stopped = False

    def history_for(self, epoch: int) -> History:
        """What that epoch is to pass over."""
        if epoch < self._stopped_in:
            return self._loaded
        return self._reached if epoch == self._stopped_in else self._start

    def starts_over(self, epoch: int) -> bool:
        """Whether that epoch goes back to the first row."""
        return epoch > self._stopped_in and not self._is_stopped

    def note(self, epoch: int, source: FileSource, *, has_ended: bool) -> None:
        if self._is_stopped:
            return
        own = History.of(source.position(), self._loaded.fields)
        self._first = own if epoch == 0 else self._first
        if self._count == 1 or (has_ended and epoch == self._count - 1):
            self.history = self._first
            return
        reached = own if epoch >= self._stopped_in else self._reached
        values = {"count": self._count, "epoch": max(epoch, self._stopped_in)}
        self.history = self._first.with_epochs(State(values, {"reached": reached.marks, "start": self._start.marks}))

    def note_stop(self) -> None:
        """The later epochs read nothing, and the last of them only saves."""
        self._is_stopped = True
