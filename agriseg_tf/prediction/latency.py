"""The frame rate and latency of labeling a live source."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from agriseg_tf.media.frame_source import FrameStamp


@dataclass
class LatencyStats:
    """Statistics of a live source. Latency runs from a frame's decoding to its labels, so it excludes transmission.

    Attributes:
        dropped_frame_count: The frames that were skipped for a newer one.
    """

    dropped_frame_count: int = 0
    _millisecond_counts: Counter[int] = field(default_factory=Counter)
    _start_ns: int | None = None
    _end_ns: int = 0

    def record_frame(self, stamp: FrameStamp) -> None:
        """Record that the labels of the frame with `stamp` are ready now."""
        self._end_ns = time.time_ns()
        self._start_ns = self._start_ns or stamp.receive_time_ns
        self._millisecond_counts[round((self._end_ns - stamp.receive_time_ns) / 1e6)] += 1

    @property
    def frame_rate(self) -> float:
        """The frames labeled per second."""
        if self._start_ns is None:
            return 0.0
        return self._millisecond_counts.total() * 1e9 / max(self._end_ns - self._start_ns, 1)

    def get_latency_quantile(self, quantile: float = 0.5) -> int:
        """Return a quantile, from 0 to 1, of the latency in milliseconds."""
        values, counts = np.array(sorted(self._millisecond_counts.items()) or [(0, 1)]).T
        return int(values[np.searchsorted(counts.cumsum(), quantile * counts.sum())])

    def __str__(self) -> str:
        return (
            f"Rate: {self.frame_rate:.1f} frames a second. Latency: {self.get_latency_quantile()} ms, and "
            f"{self.get_latency_quantile(0.95)} ms or less for 95% of the frames. "
            f"Dropped: {self.dropped_frame_count} frames."
        )
