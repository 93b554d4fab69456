"""The input handling that `Stream` and the runner share."""

import datetime
import math
from fractions import Fraction

import numpy as np
import pytest

from agriseg_tf.runtime.base import BaseSegmenter, SegmentationResult

FRAME = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)


class BrightestChannelSegmenter(BaseSegmenter):
    def __init__(self, channel_order="rgb"):
        super().__init__([None] * 3, True, channel_order)

    def __call__(self, frame, time=None):
        return self._segment_frame(frame, time)

    def _undistort_frame(self, frame):
        return frame

    def _run_network(self, image):
        return {"unary": -np.float32(image[None])}

    def _decode_outputs(self, outputs, smoothed_unary, size):
        return SegmentationResult(smoothed_unary[0].argmin(-1), np.ones(size, np.float32))


def test_bgr_frames_give_the_same_labels():
    np.testing.assert_array_equal(BrightestChannelSegmenter("bgr")(FRAME[..., ::-1]).labels, FRAME.argmax(-1))
    np.testing.assert_array_equal(BrightestChannelSegmenter()(FRAME).labels, FRAME.argmax(-1))
    with pytest.raises(ValueError, match="`channel_order` is 'brg'"):
        BrightestChannelSegmenter("brg")


@pytest.mark.parametrize(
    "time",
    [
        datetime.datetime(2026, 5, 1),
        datetime.timedelta(seconds=1),
        np.datetime64(1, "ns"),
        np.timedelta64(1, "ns"),
        "1.5",
        (1, 0),
        math.nan,
    ],
)
def test_time_that_is_not_seconds_is_rejected_on_the_first_frame(time):
    with pytest.raises(ValueError, match=r"`time` is .* number of seconds.*timestamp\(\)"):
        BrightestChannelSegmenter()(FRAME, time)


@pytest.mark.parametrize("convert_time", [float, np.float32, np.array, Fraction])
def test_frozen_camera_has_zero_confidence_after_one_second_until_a_frame_changes(convert_time):
    segmenter, buffer = BrightestChannelSegmenter(), FRAME.copy()
    is_confident = [segmenter(buffer, convert_time(time)).confidence.all() for time in (5, 5.75, 6, 9)]
    assert is_confident == [True, True, False, False]
    # Capture APIs overwrite one buffer.
    buffer[3, 4, 0] ^= 1
    assert segmenter(buffer, 10).confidence.all()


@pytest.mark.parametrize("times", [(None, None, None), (0, None, 2), (5, 0, 0.5)])
def test_repeated_frames_are_not_frozen_without_a_continuous_clock(times):
    segmenter = BrightestChannelSegmenter()
    assert all(segmenter(FRAME, time).confidence.all() for time in times)
