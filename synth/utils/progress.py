"""The progress-reporting interface of long jobs."""


class Progress:
    """Receives progress reports and discards them. Subclass it to display them."""

    def log_message(self, message: str) -> None:
        """Log the informational `message`. May be called from any thread."""

    def start(self, task: str, total: int, unit: str = "frames") -> None:
        """Start the task named `task`, of `total` steps counted in `unit`. End any earlier one."""

    def advance(self, steps: int = 1) -> None:
        """Add `steps` to the completed steps of the current task."""

    def record_worker_frame(self, host_name: str) -> None:
        """Attribute the step that `advance` reports next to the cluster host `host_name`."""


NULL_PROGRESS = Progress()
