"""The baseline: segmentation_models.pytorch, trained for a fixed CPU time after a search on `val`.

It runs in a separate environment, and imports nothing of agriseg:

    python -m venv peer && peer/bin/pip install segmentation-models-pytorch opencv-python-headless onnx onnxruntime
    peer/bin/python benchmarks/smp_baseline.py DATA WORK --search 1 --minutes 20

The search tries each encoder, then each decoder, then each rate, for `--search` CPU minutes each, and keeps the best
so far. That time is not charged to the peer. It gets what our models get: ImageNet weights; zoomed, mirrored and
recoloured crops, half of them on rare classes; class weights and a Dice loss; and a schedule that ends with its time.

Results are added to WORK/peer.jsonl, and a trial that is already recorded is not run again. The final network goes to
WORK as ONNX, for compare_smp.py. Masks must hold indices, and any value past the classes is void.
"""

import argparse
import csv
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from torch.nn import functional

CHOICES = {
    "encoder": ["mobilenetv4_conv_small", "mobilenetv3_large_100", "resnet18"],
    "decoder": ["FPN", "DeepLabV3Plus", "Linknet"],
    "rate": [1e-3, 3e-4, 3e-3],
}
CROP, BATCH, VOID = (192, 256), 4, 255
# The area to which `fast` resizes a frame.
AREA = 288 * 576


class BaselineNetwork(torch.nn.Module):
    """RGB (B, H, W, 3) from 0 to 255, to logits (B, L, h, w).

    Its last upsampling is left to the caller, so that the loss runs at a quarter of the size, as ours does.
    """

    def __init__(self, encoder: str, decoder: str, classes: int) -> None:
        super().__init__()
        # At their default widths these two decoders take several times as long as a mobile encoder.
        options = {
            "DeepLabV3Plus": {"decoder_channels": 64, "decoder_atrous_rates": (2, 4, 6), "upsampling": 1},
            "FPN": {"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 32, "upsampling": 1},
        }
        self.net = smp.create_model(
            decoder, f"tu-{encoder}", True, classes=classes, **options.get(decoder, {})
        )
        self.mean, self.std = torch.tensor([123.7, 116.3, 103.5]), torch.tensor([58.4, 57.1, 57.4])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(((images.float() - self.mean) / self.std).permute(0, 3, 1, 2))


class BaselinePredictor(torch.nn.Module):
    """Maps a frame to its labels, including both resizes, as in deployment."""

    def __init__(self, network: BaselineNetwork, size: tuple[int, int]) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pixels = functional.interpolate(
            images.float().permute(0, 3, 1, 2), get_working_size(self.size), mode="bilinear"
        )
        logits = self.network(pixels.permute(0, 2, 3, 1))
        return functional.interpolate(logits, self.size, mode="bilinear").argmax(1)


def get_working_size(size: tuple[int, int]) -> list[int]:
    return [32 * round(side * math.sqrt(AREA / math.prod(size)) / 32) for side in size]


def read_split(directory: Path, classes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    paths = sorted((directory / "images").iterdir())
    masks = (np.array(Image.open(directory / "masks" / f"{path.stem}.png")) for path in paths)
    return [
        (np.array(Image.open(path)), np.where(mask < classes, mask, VOID).astype(np.uint8))
        for path, mask in zip(paths, masks, strict=True)
    ]


def generate_crops(frames: list, frequencies: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    while True:
        image, mask = frames[rng.integers(len(frames))]
        span = np.minimum(
            np.divide(CROP, get_working_size(mask.shape)) * mask.shape / rng.uniform(0.75, 1.5), mask.shape
        )
        center, coarse = rng.random(2) * mask.shape, mask[::4, ::4]
        class_weights = frequencies**-0.5 * (
            np.bincount(coarse.ravel(), minlength=256)[: len(frequencies)] > 0
        )
        if rng.random() < 0.5 and class_weights.any():
            positions = np.argwhere(
                coarse == rng.choice(len(class_weights), p=class_weights / class_weights.sum())
            )
            center = 4 * rng.choice(positions) + rng.uniform(-0.3, 0.3, 2) * span
        corner = np.clip(center - span / 2, 0, mask.shape - span)
        window, mirror = (
            tuple(map(slice, corner.astype(int), (corner + span).astype(int))),
            rng.choice([1, -1]),
        )
        curve = 255 * (np.linspace(0, 1, 256) * rng.uniform(0.8, 1.25)) ** rng.uniform(0.7, 1.4)
        yield (
            cv2.LUT(cv2.resize(image[window], CROP[::-1]), curve.clip(0, 255).astype(np.uint8))[:, ::mirror],
            cv2.resize(mask[window], CROP[::-1], interpolation=cv2.INTER_NEAREST_EXACT)[:, ::mirror],
        )


def train_network(frames: list, classes: int, trial: dict) -> tuple[BaselineNetwork, int]:
    torch.manual_seed(0)
    pixels = sum(np.bincount(mask.ravel(), minlength=256) for _, mask in frames)[:classes]
    frequencies = np.maximum(pixels / pixels.sum(), 1e-3)
    weights, dice = (
        torch.tensor(frequencies**-0.2).float(),
        smp.losses.DiceLoss("multiclass", ignore_index=VOID),
    )
    network, samples = (
        BaselineNetwork(trial["encoder"], trial["decoder"], classes),
        generate_crops(frames, frequencies),
    )
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    start, steps = time.process_time(), 0
    while (progress := (time.process_time() - start) / (60 * trial["minutes"])) < 1:
        optimizer.param_groups[0]["lr"] = trial["rate"] * min(
            progress / 0.04, (1 + math.cos(math.pi * progress)) / 2
        )
        images, masks = (
            torch.as_tensor(np.stack(x)) for x in zip(*(next(samples) for _ in range(BATCH)), strict=True)
        )
        logits = network(images).contiguous()
        stride = CROP[0] // logits.shape[2]
        middle = (stride - steps % 2) // 2
        masks = masks[:, middle::stride, middle::stride].long().contiguous()
        optimizer.zero_grad()
        (functional.cross_entropy(logits, masks, weights, ignore_index=VOID) + dice(logits, masks)).backward()
        optimizer.step()
        steps += 1
    return network.eval(), steps


@torch.no_grad()
def compute_mean_iou(network: BaselineNetwork, frames: list, classes: int) -> float:
    counts = np.zeros(classes**2, int)
    for image, mask in frames:
        labels = BaselinePredictor(network, mask.shape)(torch.as_tensor(image)[None])[0].numpy()
        counts += np.bincount((mask.astype(int) * classes + labels)[mask != VOID], minlength=classes**2)
    counts = counts.reshape(classes, classes)
    union, is_present = counts.sum(0) + counts.sum(1) - counts.diagonal(), counts.sum(1) > 0
    return 100 * float(np.mean(counts.diagonal()[is_present] / union[is_present]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--search", type=float, default=1, help="CPU minutes for each trial")
    parser.add_argument("--minutes", type=float, nargs="*", default=[20], help="for each final run")
    for name, values in CHOICES.items():
        parser.add_argument(f"--{name}", type=type(values[0]), nargs="+", default=values, help="to search")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with (args.data / "classes.csv").open(encoding="utf-8") as file:
        classes = sum(row["name"] != "void" for row in csv.DictReader(file))
    splits = {split: read_split(args.data / split, classes) for split in ("train", "val", "test")}
    args.work.mkdir(parents=True, exist_ok=True)
    (log := args.work / "peer.jsonl").touch()

    def score_trial(trial: dict, split: str) -> float:
        for row in map(json.loads, log.read_text().splitlines()):
            if split in row and trial.items() <= row.items():
                return row[split]
        network, steps = train_network(splits["train"], classes, trial)
        row = trial | {
            "steps": steps,
            split: compute_mean_iou(network, splits[split][:: 1 + 2 * (split == "val")], classes),
        }
        if split == "test":
            frame, row["file"] = torch.as_tensor(splits[split][0][0])[None], f"peer_{trial['minutes']:g}.onnx"
            predictor = BaselinePredictor(network, tuple(frame.shape[1:3])).eval()
            torch.onnx.export(
                predictor,
                (frame,),
                args.work / row["file"],
                input_names=["images"],
                output_names=["labels"],
                dynamo=False,
            )
        with log.open("a") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)
        return row[split]

    best = {name: getattr(args, name)[0] for name in CHOICES} | {"minutes": args.search}
    for name in CHOICES:
        if len(values := getattr(args, name)) > 1:
            best = max(
                (best | {name: value} for value in values), key=lambda trial: score_trial(trial, "val")
            )
    for minutes in args.minutes:
        score_trial(best | {"minutes": minutes}, "test")


if __name__ == "__main__":
    main()
