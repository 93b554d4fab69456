"""Crop and weed F1 on weedNet's multispectral drone frames (Sa et al., 2017; GPL-3.0).

    python benchmarks/weednet.py SOURCE WORK [--bands nir red] [--split val] [--no-composites]

SOURCE is `data/Sequoia/SequoiaMulti_30` of https://github.com/inkyusa/weedNet. WORK gets the dataset and a run for
each choice of bands, which a later call resumes or scores again.

Each training plot holds only crop or only weed, while the test plot holds both. A model could therefore classify a
plant by its surroundings, and no held-out training frame would reveal that. So "train" and "val" also get
composites, in which the plants of one plot are pasted into a frame of the other. "val" is the last seventh of each
plot's frames, and shares no frame with "train". "test" is the published split.

The red files of "test", unlike those of "train", are not on the grid of the other files. They are registered here by
an affine fit to the published NDVI image, which uses no label and is no input of the model.
"""

import argparse
import itertools
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from agriseg_tf import data, evaluation, models, training
from agriseg_tf.classes import ClassSet
from agriseg_tf.data.bands import write_band_table

CLASSES = ClassSet.from_names(["background", "crop", "weed"])
BANDS = "nir", "red"
VAL_FRACTION = 1 / 7
WINDOW_LENGTH = 256

#: A frame's planes by band name, and its mask as "mask".
type Planes = dict[str, np.ndarray]


def read_frame(source: Path, split: str, mask_path: Path) -> Planes:
    """Read the frame of `mask_path`. The files of the test plot all end in "crop"."""
    number, _, plot = mask_path.stem.partition("_")

    def read_band(band: str) -> np.ndarray:
        return np.asarray(Image.open(source / split / f"{number}_{band}_{plot or 'crop'}.png"))

    planes = {band: read_band(band) for band in BANDS}
    if planes["red"].shape != planes["nir"].shape:
        # Red is dark where NDVI is high.
        planes["red"] = register_plane(planes["red"], 255 - read_band("ndvi"))
    return planes | {"mask": np.asarray(Image.open(mask_path))}


def register_plane(plane: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Warp `plane` onto the grid of `reference`, by an affine fit to the phase correlations of square windows."""
    taper = cv2.createHanningWindow((WINDOW_LENGTH, WINDOW_LENGTH), cv2.CV_32F)
    starts = (np.linspace(0, length - WINDOW_LENGTH, 5).astype(int) for length in reference.shape)
    centers, shifts = [], []
    for top, left in itertools.product(*starts):
        window = np.s_[top : top + WINDOW_LENGTH, left : left + WINDOW_LENGTH]
        shift, _ = cv2.phaseCorrelate(np.float32(reference[window]), np.float32(plane[window]), taper)
        centers.append((left + WINDOW_LENGTH / 2, top + WINDOW_LENGTH / 2))
        shifts.append(shift)
    matrix, _ = cv2.estimateAffine2D(np.array(centers), np.add(centers, shifts))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, reference.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def compose_frames(crop: Planes, weed: Planes, *, on_crop_soil: bool) -> Planes:
    """Combine a frame of each plot on the soil of one of them. Crop covers weed, as the taller plant."""
    height, width = np.minimum(crop["mask"].shape, weed["mask"].shape)
    crop, weed = ({name: plane[:height, :width] for name, plane in frame.items()} for frame in (crop, weed))
    is_crop = crop["mask"] > 0
    shows_crop_frame = is_crop | (weed["mask"] == 0) if on_crop_soil else is_crop
    alpha = cv2.GaussianBlur(shows_crop_frame.astype(np.float32), (0, 0), 1)
    composite = {
        name: np.rint(alpha * crop[name] + (1 - alpha) * weed[name]).astype(np.uint8) for name in crop
    }
    return composite | {"mask": np.where(is_crop, crop["mask"], weed["mask"])}


def write_frame(directory: Path, stem: str, planes: Planes) -> None:
    for name, plane in planes.items():
        path = directory / (f"masks/{stem}.png" if name == "mask" else f"images/{stem}_{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(plane).save(path, compress_level=1)


def write_dataset(source: Path, root: Path, *, with_composites: bool) -> None:
    """Write the dataset. "val" always has composites, so that its scores are comparable between options."""
    for mask_path in sorted((source / "testannot").glob("*.png")):
        write_frame(root / "test", mask_path.stem, read_frame(source, "test", mask_path))
    plots = [sorted((source / "trainannot").glob(f"*_{plot}.png")) for plot in ("crop", "weed")]
    blocks = [np.split(paths, [round(len(paths) * (1 - VAL_FRACTION))]) for paths in plots]
    for split, crop_paths, weed_paths in zip(("train", "val"), *blocks, strict=True):
        frames = {path: read_frame(source, "train", path) for path in (*crop_paths, *weed_paths)}
        for path, planes in frames.items():
            write_frame(root / split, path.stem, planes)
        for index, weed_path in enumerate(weed_paths if with_composites or split == "val" else ()):
            crop = frames[crop_paths[index % len(crop_paths)]]
            planes = compose_frames(crop, frames[weed_path], on_crop_soil=index % 2 == 0)
            write_frame(root / split, f"{index:04}_composite", planes)
    CLASSES.write(root / "classes.csv")


def format_f1(confusion: np.ndarray) -> str:
    """Format each class's F1 over all pixels of a split, and their mean."""
    scores = 2 * np.diag(confusion) / (confusion.sum(0) + confusion.sum(1))
    cells = (f"{name} {score:.3f}" for name, score in zip(CLASSES.names, scores, strict=True))
    return f"{', '.join(cells)}, mean {scores.mean():.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--bands", nargs="+", choices=BANDS, default=BANDS)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--no-composites", action="store_true", help="train on the single-plot frames only")
    parser.add_argument("--backbone", default="fast")
    parser.add_argument("--image-size", type=int, nargs=2, default=(512, 736))
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()

    suffix = "-plain" if args.no_composites else ""
    root = args.work_directory / f"data{suffix}"
    run_directory = args.work_directory / f"run-{'-'.join(args.bands)}{suffix}"
    if not (root / "classes.csv").exists():
        write_dataset(args.source, root, with_composites=not args.no_composites)
    write_band_table(root, args.bands, [f"*_{band}.png" for band in args.bands])
    dataset = data.load(root)
    settings = training.Settings(
        backbone=args.backbone, image_size=tuple(args.image_size), epochs=args.epochs
    )
    start = time.process_time()
    training.train(dataset, run_directory, settings, resume=True)
    print(f"{dataset}: {time.process_time() - start:.0f} CPU seconds of training")
    report = evaluation.evaluate(models.load(run_directory), dataset, args.split)
    print(f"F1 on {args.split}: {format_f1(np.asarray(report.confusion))}")


if __name__ == "__main__":
    main()
