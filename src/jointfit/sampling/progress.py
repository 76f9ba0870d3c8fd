"""The progress bar, on standard error. It never goes back, and is full only at the end."""

import sys
import threading

from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone{postfix}"
_TERMINAL_SECONDS = 0.1  # between refreshes
_LOG_SECONDS = 3.0  # A log file keeps every refresh, so it gets fewer.
_NEARLY_FULL = 0.99


class Progress:
    """Nobody knows how many stages a fit will need, so each fills a share of what is left."""

    def __init__(self, shown: bool) -> None:
        interval = _TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_SECONDS
        self.bar = tqdm(
            total=1.0,
            disable=not shown,
            bar_format=_FORMAT,
            mininterval=interval,
            miniters=0,
            delay=interval,
            leave=False,
        )
        self.shown = shown
        self._lock = threading.Lock()
        self._is_stopped = False
        self._filled = 0.0
        # These describe the current stage.
        self._unit = ""
        self._total = 0
        self._done = 0
        self._fill_per_unit = 0.0
        self._began = 0.0

    def _elapsed(self) -> float:
        return float(self.bar.format_dict["elapsed"]) if self.shown else 0.0

    def begin(
        self, stage: str, total: int, unit: str = "draws", share: float = _NEARLY_FULL
    ) -> None:
        """The stage fills `share` of what is left. The rest is for work that may follow it."""
        self._unit = unit
        self._total = total
        self._done = 0
        self._fill_per_unit = share * (1 - self._filled) / max(total, 1)
        self._began = self._elapsed()
        self.bar.set_description_str(stage, refresh=False)

    def tick(self, count: int) -> bool:
        """Returns whether to go on, which is how the chains' threads learn of Ctrl-C."""
        with self._lock:
            fill = min(count * self._fill_per_unit, max(_NEARLY_FULL - self._filled, 0))
            self._done += count
            self._filled += fill
            left = (self._elapsed() - self._began) * max(self._total / self._done - 1, 0)
            self.bar.set_postfix_str(
                f"{self._done}/{self._total} {self._unit}, {tqdm.format_interval(left)} left",
                refresh=False,
            )
            self.bar.update(fill)
        return not self._is_stopped

    def say(self, message: object) -> None:
        if self.shown:
            tqdm.write(str(message), file=sys.stderr)

    def close(self) -> None:
        self._is_stopped = True
        self.bar.close()
