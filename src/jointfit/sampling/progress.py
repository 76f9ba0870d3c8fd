"""The progress bar, on standard error. It never goes back, and is full only at the end."""

import sys
import threading

from tqdm import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone{postfix}"


class Progress:
    def __init__(self, shown: bool) -> None:
        interval = 0.1 if sys.stderr.isatty() else 3.0  # a log file keeps every refresh
        self.bar = tqdm(
            total=1.0,
            disable=not shown,
            bar_format=_FORMAT,
            mininterval=interval,
            miniters=0,
            delay=interval,
            leave=False,
        )
        self.shown, self.lock, self.stopped = shown, threading.Lock(), False
        self.filled = self.each = 0.0
        self.done, self.total, self.unit, self.began = 0, 0, "", 0.0

    def _elapsed(self) -> float:
        return float(self.bar.format_dict["elapsed"]) if self.shown else 0.0

    def begin(self, stage: str, total: int, unit: str = "draws", share: float = 0.99) -> None:
        """The stage fills `share` of what is left. The rest is for work that may follow it."""
        self.each, self.done = share * (1 - self.filled) / max(total, 1), 0
        self.total, self.unit, self.began = total, unit, self._elapsed()
        self.bar.set_description_str(stage, refresh=False)

    def tick(self, count: int) -> bool:
        """Returns whether to go on, which is how the chains' threads learn of Ctrl-C."""
        with self.lock:
            step = min(count * self.each, max(0.99 - self.filled, 0))
            self.done, self.filled = self.done + count, self.filled + step
            left = (self._elapsed() - self.began) * max(self.total / self.done - 1, 0)
            self.bar.set_postfix_str(
                f"{self.done}/{self.total} {self.unit}, {tqdm.format_interval(left)} left",
                refresh=False,
            )
            self.bar.update(step)
        return not self.stopped

    def say(self, message: object) -> None:
        if self.shown:
            tqdm.write(str(message), file=sys.stderr)

    def close(self) -> None:
        self.stopped = True
        self.bar.close()
