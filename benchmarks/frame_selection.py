"""Counts the distinct views that `agriseg frames --select` and even spacing give for the same number of frames.

    python benchmarks/frame_selection.py CAMVID

The training frames serve as footage, first as they are and then with stops inserted. A stop repeats one frame, with
sensor noise and one pixel of vibration.
"""

import argparse
from functools import partial

import numpy as np

from agriseg_cli.startup import import_library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset directory whose training frames are in the order of a drive")
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--stops", type=int, default=3)
    parser.add_argument("--stop-length", type=int, default=200)
    args = parser.parse_args()
    import_library()
    from agriseg_tf.capture import select_frames
    from agriseg_tf.data import load
    from agriseg_tf.data.splits import sample_evenly

    frames = load(args.data, record=False).frames("train")
    repeats = np.ones(len(frames), int)
    repeats[np.random.default_rng(0).choice(len(frames), args.stops, replace=False)] = args.stop_length
    ideal_views = np.array(sample_evenly(range(len(frames)), args.frames))

    def simulate_capture(view: int, seed: int) -> np.ndarray:
        image, rng = frames[view].image(), np.random.default_rng(seed)
        noise = rng.integers(-5, 6, image.shape, np.int16)
        return (np.roll(image, rng.integers(0, 2, 2), (0, 1)) + noise).clip(0, 255).astype(np.uint8)

    print(f"{'':32}distinct views    largest deviation from even spacing of the drive, in frames")
    for footage, views in (
        ("moving", np.arange(len(frames))),
        ("with stops", np.arange(len(frames)).repeat(repeats)),
    ):
        readers = [partial(simulate_capture, view, seed) for seed, view in enumerate(views)]
        selections = {
            "selected": views[select_frames(readers, args.frames)],
            "evenly spaced": sample_evenly(views, args.frames),
        }
        for method, selected in selections.items():
            print(
                f"{footage + ', ' + method:32}{len(set(selected)):15}   {np.abs(selected - ideal_views).max()}"
            )


if __name__ == "__main__":
    main()
