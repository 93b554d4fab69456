"""The gain of temporal smoothing, on a split of consecutive frames such as CamVid's `val`.

    python benchmarks/stream.py MODEL DATA [--split val] [--rate 15] [--person pedestrian]

Flicker is the fraction of pixels whose label changes along the optical flow while their true class does not. That flow
is OpenCV's DIS at its medium preset, which is finer than the stream's. The two modes alternate on each frame,
and times are medians.

With `--person`, the largest people in `train` are extracted by their masks and pasted into the video. Each enters
from the image border, from behind an occluder, and within one frame. A person is detected when half their pixels are.
"""

import argparse
import time
from collections.abc import Iterator

import cv2
import numpy as np

import agriseg_tf as ag
from agriseg_tf.classes import VOID
from agriseg_tf.inference.temperature_scaling import compute_calibration_error
from agriseg_tf.metrics.confusion import compute_class_scores, compute_confusion_matrix

PERSON_COUNT, FRAMES_BEFORE_ENTRY, FRAMES_AFTER_ENTRY = 4, 5, 8


def compute_flicker(
    images: list[np.ndarray], masks: list[np.ndarray], *labelings: list[np.ndarray]
) -> np.ndarray:
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    gray_images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    pixels = np.dstack(np.meshgrid(*map(np.arange, gray_images[0].shape[::-1]))).astype(np.float32)
    changed, pixel_count = np.zeros(len(labelings)), 0
    for index in range(1, len(images)):
        sources = pixels + flow.calc(gray_images[index], gray_images[index - 1], None)
        mask, *earlier = (
            cv2.remap(maps[index - 1], sources, None, cv2.INTER_NEAREST, borderValue=VOID)
            for maps in (masks, *labelings)
        )
        is_static = (mask == masks[index]) & (mask != VOID)
        changed += [
            np.sum(is_static & (old != new[index])) for old, new in zip(earlier, labelings, strict=True)
        ]
        pixel_count += is_static.sum()
    return changed / pixel_count


def extract_people(data: ag.data.Dataset, person: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for frame in sorted(data.frames("train"), key=lambda frame: -frame.pixel_counts[person])[:PERSON_COUNT]:
        _, regions, boxes, _ = cv2.connectedComponentsWithStats(np.uint8(frame.mask() == person))
        largest = 1 + boxes[1:, cv2.CC_STAT_AREA].argmax()
        x, y, width, height, _ = boxes[largest]
        yield frame.image()[y : y + height, x : x + width], regions[y : y + height, x : x + width] == largest


def generate_entry_clips(images: list[np.ndarray], crop: np.ndarray, crop_mask: np.ndarray) -> Iterator[list]:
    """Yield clips of (frame, person mask)."""
    (height, width), (rows, columns) = images[0].shape[:2], crop_mask.shape
    top = min(max(0, height * 3 // 4 - rows), height - rows)
    for start, (edge, frames_to_enter) in enumerate([(0, 4), (width // 3, 4), (width // 2, 1)]):
        clip = []
        for index, image in enumerate(
            images[start * len(images) // 3 :][: FRAMES_BEFORE_ENTRY + FRAMES_AFTER_ENTRY]
        ):
            visible_columns = int(
                np.clip((index + 1 - FRAMES_BEFORE_ENTRY) / frames_to_enter, 0, 1) * columns
            )
            left = edge + 2 * max(0, index + 1 - FRAMES_BEFORE_ENTRY - frames_to_enter)
            frame, person_mask = image.copy(), np.zeros((height, width), bool)
            person_mask[top : top + rows, left : left + visible_columns] = crop_mask[
                :, columns - visible_columns :
            ]
            frame[person_mask] = crop[:, columns - visible_columns :][
                crop_mask[:, columns - visible_columns :]
            ]
            clip.append((frame, person_mask))
        yield clip


def find_first_detection(stream: ag.prediction.Stream, clip: list, person: int) -> int:
    stream.reset()
    for index, (frame, person_mask) in enumerate(clip):
        if 2 * np.sum(stream(frame).labels[person_mask] == person) > person_mask.sum():
            return index
    return len(clip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--rate", type=float, default=15)
    parser.add_argument("--person")
    args = parser.parse_args()

    model, data = ag.models.load(args.model), ag.data.load(args.data)
    frames = data.frames(args.split)
    images, masks = [frame.image() for frame in frames], [frame.mask() for frame in frames]
    streams = [ag.prediction.Stream(model, corrected=True, frame_by_frame=flag) for flag in (True, False)]
    results, seconds = ([], []), ([], [])
    for index, image in enumerate(images):
        for stream, mode_results, mode_seconds in zip(streams, results, seconds, strict=True):
            start = time.perf_counter()
            mode_results.append(stream(image, index / args.rate))
            mode_seconds.append(time.perf_counter() - start)

    labels = [[result.labels for result in mode_values] for mode_values in results]
    counts = [
        sum(
            compute_confusion_matrix(*pair, len(model.classes))
            for pair in zip(masks, mode_values, strict=True)
        )
        for mode_values in labels
    ]
    ious = [100 * compute_class_scores(mode_values)["iou"].numpy() for mode_values in counts]
    flicker = compute_flicker(images, masks, *labels)
    print("| | mIoU | Flicker | Calibration error | ms a frame |\n|---|--:|--:|--:|--:|")
    for index, name in enumerate(["Frame by frame", "Stream"]):
        error = compute_calibration_error(
            (result.labels, result.confidence, mask)
            for result, mask in zip(results[index], masks, strict=True)
        )
        row = (
            f"{np.nanmean(ious[index]):.1f} | {flicker[index]:.2%} | {error:.1%} | "
            f"{1000 * np.median(seconds[index]):.1f}"
        )
        print(f"| {name} | {row} |")
    print(
        ", ".join(
            f"{name} {gain:+.1f}" for name, gain in zip(model.classes.names, ious[1] - ious[0], strict=True)
        )
    )

    if args.person:
        person = model.classes.names.index(args.person)
        clips = [
            clip
            for person_crop in extract_people(data, person)
            for clip in generate_entry_clips(images, *person_crop)
        ]
        detections = [[find_first_detection(stream, clip, person) for stream in streams] for clip in clips]
        delays = [
            late - early for early, late in detections if early < FRAMES_BEFORE_ENTRY + FRAMES_AFTER_ENTRY
        ]
        print(
            f"Frames by which the stream finds a person later, in {len(delays)} of {len(clips)} clips: {delays}"
        )


if __name__ == "__main__":
    main()
