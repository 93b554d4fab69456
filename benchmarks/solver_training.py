"""The cost of the structured hinge per training step, for benchmarks/solver.py."""

import time

import keras
import numpy as np
import tensorflow as tf

import agriseg_tf as ag

STEP_COUNT = 12
ROUND_COUNT = 3


def measure_step_seconds(
    trained: ag.models.DeepSSVM, data: ag.data.Dataset
) -> dict[str, tuple[float, float]]:
    """Time a step of `fit` for a deep SSVM like `trained` and for its softmax baseline, untrained and trained.

    An untrained network's energies are the hardest to minimise. The models alternate on the same batches.
    """
    keras.utils.set_random_seed(0)
    options = {"backbone": trained.backbone, "image_size": trained.image_size}
    models = [
        family(data.classes, trained.class_frequencies, **options)
        for family in (ag.models.DeepSSVM, ag.models.Softmax)
    ]
    # Cached in advance, to exclude data loading and feature extraction, which both models share.
    batches = models[0].batches(data, "train").take(STEP_COUNT + 1).cache()
    sum(1 for _ in batches)

    def measure_both() -> tuple[float, float]:
        ssvm_seconds, softmax_seconds = np.median(
            [[_measure_mean_step(model, batches) for model in models] for _ in range(ROUND_COUNT)], 0
        )
        return ssvm_seconds, softmax_seconds

    untrained_seconds = measure_both()
    for model in models:
        model.inherit(trained)
    return {"first steps": untrained_seconds, "trained": measure_both()}


def _measure_mean_step(model: keras.Model, batches: tf.data.Dataset) -> float:
    """Exclude the first step, which may trace the graph."""
    end_times = []
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: end_times.append(time.perf_counter())
    )
    model.fit(batches, callbacks=[timer], shuffle=False, verbose=0)
    return np.diff(end_times).mean()
