"""The effect of synthetic people and animals on a student whose footage has almost none.

    python benchmarks/copy_paste.py DATA [--frames 90] [--steps 1100]

DATA contains ycor and outdoor_test. `farm` labels frames of YCOR's trails, and two students train on them for the
same number of steps, with and without the pasted copies. Both are scored on real people and animals.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

import agriseg_tf as ag
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.teaching.soft_labels import plan_teaching, run_teaching

GROUND_CLASSES = "grass", "soil", "paving", "crop", "stubble"


def train_student(data: ag.data.Dataset, step_count: int) -> ag.models.SegmentationModel:
    keras.utils.set_random_seed(0)
    model = ag.models.Softmax(data.classes, data.class_frequencies(), backbone="fast")
    batches = model.batches(data)
    model.fit(batches, epochs=max(1, round(step_count / len(batches))), shuffle=False, verbose=0)
    return model


def print_scores(model: ag.models.SegmentationModel, test_data: ag.data.Dataset) -> None:
    names = model.classes.names
    confusion = np.zeros((256, len(names)), np.int64)
    for frame in test_data.frames("test"):
        pairs = frame.mask().astype(int) * len(names) + model.predict_on_batch(frame.image()[None])[0]
        confusion += np.bincount(pairs.ravel(), minlength=confusion.size).reshape(confusion.shape)
    living_rows = [test_data.classes.names.index(name) for name in ("person", "animal")]
    is_living, is_ground = np.isin(names, ("person", "animal")), np.isin(names, GROUND_CLASSES)
    for row in living_rows:
        name, fractions = test_data.classes.names[row], confusion[row] / confusion[row].sum()
        print(
            f"  {name}: {fractions[names.index(name)]:.1%} correct, {fractions[is_living].sum():.1%} living, "
            f"{fractions[is_ground].sum():.1%} ground"
        )
    other_counts = np.delete(confusion[: len(test_data.classes)], living_rows, 0).sum(0)
    print(f"  other classes: {other_counts[is_living].sum() / other_counts.sum():.1%} living")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=90)
    parser.add_argument("--steps", type=int, default=1100)
    args = parser.parse_args()
    teacher, test_data = ag.models.load("farm"), ag.data.load(args.data / "outdoor_test", record=False)
    images = sample_evenly(sorted((args.data / "ycor/train/images").iterdir()), args.frames)
    plan = plan_teaching(ag.data.Dataset(teacher.classes, {}), teacher, images)
    pasted = run_teaching(plan)
    original = replace(pasted, splits={"train": pasted.frames("train")[: len(plan.splits["train"])]})
    for title, data in (("Without synthetic objects", original), ("With synthetic objects", pasted)):
        print(title)
        print_scores(train_student(data, args.steps), test_data)


if __name__ == "__main__":
    main()
