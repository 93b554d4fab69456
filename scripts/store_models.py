"""Write example models and their outputs for a new format version, into a directory such as tests/stored/v3/models.

The weights are random but periodic, so that they compress to a few kilobytes.
"""

import argparse
import lzma
from pathlib import Path

import numpy as np

import agriseg_tf as ag

# The constructor options of each `DeepSSVM` example. Version 3 changed only what all families share.
EXAMPLES = {"paper": {"backbone": "paper", "image_size": (16, 24)}}
CLASSES = ag.classes.ClassSet.from_names(["soil", "crop", "worker"], ["drivable", "crop", None])
WEIGHT_PERIOD = 13


def randomize_weights(model: ag.models.SegmentationModel, rng: np.random.Generator) -> None:
    for weight in model.weights:
        if weight.dtype == "float32" and weight.ndim:
            deviation = 0.1 / np.sqrt(np.prod(weight.shape[:-1]))
            pattern = np.resize(weight.numpy().ravel()[:WEIGHT_PERIOD], WEIGHT_PERIOD)
            weight.assign(np.resize(pattern + rng.normal(0, deviation, WEIGHT_PERIOD), weight.shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory, rng = parser.parse_args().directory, np.random.default_rng(0)
    prediction_directory = directory.parent.with_name(f"{directory.parent.name}-predictions")
    directory.mkdir(parents=True)
    prediction_directory.mkdir(exist_ok=True)
    images = ag.data.synthetic(1, 0, 0, size=(32, 48)).frames("train")[0].image()[None]
    for name, options in EXAMPLES.items():
        model = ag.models.DeepSSVM(CLASSES, weights=None, **options)
        randomize_weights(model, rng)
        model.temperature, model.trained_on = 1.5, frozenset({"0" * 32})
        path = directory / f"{name}.keras"
        model.save(path)
        path.with_suffix(".keras.xz").write_bytes(lzma.compress(path.read_bytes(), preset=1))
        path.unlink()
        outputs = model(images)
        energies = {key: values for key, values in outputs.items() if key in ("unary", "weights")}
        np.savez_compressed(path.with_suffix(".npz"), images=images, **energies)

        # This bias equalises the classes' mean costs, so that the labels are not constant.
        costs = outputs["unary"].numpy().reshape(-1, len(CLASSES))
        bias = costs.mean(0) - costs.mean()
        model.set_class_bias(dict(zip(model.classes.names, bias.tolist(), strict=True)))
        labels, scores = model.predictor.predict_with_grid_scores(images)
        np.savez_compressed(
            prediction_directory / name, bias=bias, labels=labels, scores=scores, tables=outputs["tables"]
        )


if __name__ == "__main__":
    main()
