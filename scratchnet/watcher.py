"""Progress callbacks, through which long-running work reports without depending on a UI."""


class Watcher:
    """A progress listener that ignores every event. Override its methods to display them."""

    def note(self, text: str) -> None:
        """Receive a one-line status message."""

    def progress(self, task: str, done: float, total: float, unit: str) -> None:
        """Receive a frequent update: `done` of `total` `unit`s. A `total` of 0 means unknown."""


SILENT = Watcher()
