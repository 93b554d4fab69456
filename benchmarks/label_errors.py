"""Compare agriseg's suspicion with cleanlab's scores: the corrupted masks in the top tenth, and the time.

    pip install cleanlab
    python benchmarks/inject_label_noise.py DATA COPY
    agriseg train COPY -o RUN --backbone fast --epochs 10
    python benchmarks/label_errors.py RUN DATA COPY [--more 20]

COPY has only about a dozen corrupted masks. For a less noisy figure, --more corrupts DATA's masks with that many other
seeds, although the model was not trained on those. Times exclude the model, and every method gets one thread.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from cleanlab.segmentation.rank import get_label_quality_scores
from inject_label_noise import CORRUPTIONS, corrupt_masks

import agriseg_tf as ag
from agriseg_tf.classes import VOID
from agriseg_tf.metrics import label_error_features, label_errors

AGRISEG = "agriseg"
# The first is cleanlab's default.
TEMPERATURES = 0.1, 0.05, 0.2
# Dataset-level methods need every frame's scores at once, which at full size would take gigabytes.
DOWNSCALE_FACTOR = 4
PIXEL_ISSUES = f"cleanlab num_pixel_issues, 1/{DOWNSCALE_FACTOR} size"

seconds: dict[str, list[float]] = defaultdict(list)


def call_timed(
    method: str, function: Callable[..., Any], /, *arguments: Any, frames: int = 1, **options: Any
) -> Any:
    start = time.thread_time()
    result = function(*arguments, **options)
    seconds[method].append((time.thread_time() - start) / frames)
    return result


def run_cleanlab(masks: np.ndarray, scores: np.ndarray, **options: Any) -> np.ndarray:
    return -get_label_quality_scores(masks, scores, verbose=False, n_jobs=1, **options)[0]


def extract_features(
    mask: np.ndarray, labels: np.ndarray, scores: np.ndarray, upsampled_scores: np.ndarray
) -> dict[str, Any]:
    """Run each method on one frame. cleanlab does not support void, so its mask takes the prediction there."""
    results = {
        AGRISEG: call_timed(
            AGRISEG, label_error_features.extract_label_error_features, mask, labels, scores, False
        )
    }
    filled = np.where(mask == VOID, labels, mask)
    for step, size in ((1, "full size"), (DOWNSCALE_FACTOR, f"1/{DOWNSCALE_FACTOR} size")):
        inputs = [
            np.ascontiguousarray(x[None, ..., step // 2 :: step, step // 2 :: step])
            for x in (filled, upsampled_scores)
        ]
        for temperature in TEMPERATURES[:1] if step == 1 else TEMPERATURES:
            method = f"cleanlab softmin {temperature}, {size}"
            results[method] = call_timed(method, run_cleanlab, *inputs, temperature=temperature)[0]
    return results | {PIXEL_ISSUES: inputs}


def rank_frames(frames: list[dict[str, Any]], names: tuple[str, ...]) -> tuple[dict[str, Any], list[Any]]:
    """Return each method's suspicion of each frame, and agriseg's causes."""
    results = {method: [frame[method] for frame in frames] for method in frames[0]}
    results[AGRISEG], causes = zip(
        *call_timed(
            "judging", list, label_errors.detect_label_errors(results[AGRISEG], names), frames=len(frames)
        ),
        strict=True,
    )
    inputs = map(np.concatenate, zip(*results[PIXEL_ISSUES], strict=True))
    results[PIXEL_ISSUES] = call_timed(
        PIXEL_ISSUES, run_cleanlab, *inputs, frames=len(frames), method="num_pixel_issues"
    )
    return results, causes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("copy", type=Path)
    parser.add_argument("--more", type=int, default=20)
    args = parser.parse_args()
    cv2.setNumThreads(1)

    model, frames = ag.models.load(args.model), ag.data.load(args.data).frames("train")
    kinds = json.loads((args.copy / "corrupted.json").read_text())
    trained_corruptions = {
        index: (kinds[stem], ag.data.read_mask(args.copy / f"train/masks/{stem}.png", model.classes))
        for index, stem in enumerate(Path(frame.name).stem for frame in frames)
        if stem in kinds
    }
    extra_corruptions = (
        corrupt_masks(len(frames), lambda index: frames[index].mask(), 200 + n) for n in range(args.more)
    )
    corruption_sets = [trained_corruptions, *extra_corruptions]
    feature_sets: list[list[dict[str, Any]]] = [[] for _ in corruption_sets]
    for index, frame in enumerate(frames):
        labels, scores = (x[0] for x in model.predictor.predict_with_grid_scores(frame.image()[None]))
        upsampled_scores = cv2.resize(scores, labels.shape[::-1])
        prediction = labels.astype(np.uint8), scores, np.moveaxis(upsampled_scores, -1, 0)
        intact_features = extract_features(frame.mask(), *prediction)
        for corrupted, features in zip(corruption_sets, feature_sets, strict=True):
            mask = np.ascontiguousarray(corrupted[index][1]) if index in corrupted else None
            features.append(intact_features if mask is None else extract_features(mask, *prediction))

    detected: dict[str, list[list[str]]] = defaultdict(list)
    cause_matches, is_false_alarm = Counter(), []
    for corrupted, features in zip(corruption_sets, feature_sets, strict=True):
        results, causes = rank_frames(features, model.classes.names)
        for method, suspicion in results.items():
            worst = np.argsort(np.negative(suspicion), kind="stable")[: len(frames) // 10]
            detected[method].append([corrupted[index][0] for index in worst if index in corrupted])
        cause_matches.update(
            causes[index] and causes[index].kind == kind for index, (kind, _) in corrupted.items()
        )
        is_false_alarm += [cause is not None for index, cause in enumerate(causes) if index not in corrupted]

    totals = Counter(kind for corrupted in corruption_sets[1:] for kind, _ in corrupted.values())
    print(f"| Method | Trained on | Other corruptions | {' | '.join(CORRUPTIONS)} | ms per frame |")
    print("|---|" + "--:|" * (3 + len(CORRUPTIONS)))
    for method, (first, *others) in detected.items():
        hits = Counter(kind for kinds_detected in others for kind in kinds_detected)
        recalls = [
            hits.total() / max(totals.total(), 1),
            *(hits[kind] / max(totals[kind], 1) for kind in CORRUPTIONS),
        ]
        mean_seconds = np.mean(seconds[method]) + (np.mean(seconds["judging"]) if method == AGRISEG else 0)
        cells = (
            method,
            f"{len(first)} of {len(trained_corruptions)}",
            *(f"{x:.0%}" for x in recalls),
            f"{1000 * mean_seconds:.2f}",
        )
        print(f"| {' | '.join(cells)} |")
    listed_count = cause_matches[True] + cause_matches[False]
    print(
        f"\nagriseg lists {listed_count / cause_matches.total():.0%} of the corrupted masks as suspects, "
        f"{cause_matches[True] / listed_count:.0%} "
        f"of those with the right cause, and {np.mean(is_false_alarm):.1%} of the other masks."
    )


if __name__ == "__main__":
    main()
