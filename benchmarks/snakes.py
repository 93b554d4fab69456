"""Learn Nowozin et al.'s snakes with a linear model and the structured hinge.

    python benchmarks/snakes.py DATA/snakes.npz

A pixel's colour gives the direction to the snake's next cell, and its label is its index in the snake, so only
directed, non-metric edges can solve it. The features are those of pystruct's example: the colours around a node, and
those of both nodes on an edge. The file holds pystruct's 200 and 100 grids, padded with 255, as `train_images`,
`train_masks`, `test_images` and `test_masks`.
"""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf

import agriseg_tf as ag

LABELS = 11
COLOURS = (0, 0, 255), (0, 255, 0), (0, 255, 255), (255, 0, 0), (255, 255, 0)  # Background first.


class LinearModel(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        options = {"kernel_initializer": "zeros", "kernel_regularizer": keras.regularizers.L2(5e-4)}
        self.nodes = keras.layers.Conv2D(LABELS, 3, **options)
        self.edges = [keras.layers.Conv2D(LABELS**2, size, **options) for size in ((3, 4), (4, 3))]

    def call(self, colours: tf.Tensor) -> dict[str, tf.Tensor]:
        tables = tf.stack([self.edges[0](colours[:, :-1]), self.edges[1](colours[:, :, :-1])], 3)
        return {
            "unary": self.nodes(colours[:, :-1, :-1]),
            "tables": tf.reshape(tables, (-1, *tables.shape[1:4], LABELS, LABELS)),
        }

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True) -> tf.Tensor:
        return tf.reduce_mean(ag.losses.structured_hinge(y, **y_pred)) + tf.add_n(self.losses)


def read_split(path: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return one-hot colours, padded for the model's windows, and masks."""
    with np.load(path) as arrays:
        images, masks = arrays[f"{split}_images"], np.int32(arrays[f"{split}_masks"])
    colours = np.where(masks == 255, 0, (images[..., None, :] == COLOURS).all(-1).argmax(-1))
    return np.eye(len(COLOURS), dtype=np.float32)[np.pad(colours, ((0, 0), (1, 2), (1, 2)))], masks


def train_model(path: str, epochs: int = 30) -> LinearModel:
    keras.utils.set_random_seed(0)
    colours, masks = read_split(path, "train")
    model, batch_size = LinearModel(), 10
    rate = keras.optimizers.schedules.CosineDecay(0.03, epochs * len(masks) // batch_size)
    model.compile(keras.optimizers.Adam(rate), jit_compile=False)
    model.fit(colours, masks, batch_size, epochs, verbose=0)
    return model


def compute_accuracy(model: LinearModel, path: str, split: str) -> float:
    colours, masks = read_split(path, split)
    labels = ag.ops.alpha_expansion(**model(colours), present=masks != 255).numpy()
    return np.mean((labels == masks)[masks != 255])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("snakes")
    path = parser.parse_args().snakes
    start = time.process_time()
    model = train_model(path)
    seconds = time.process_time() - start
    scores = [compute_accuracy(model, path, split) for split in ("train", "test")]
    print(
        f"{scores[0]:.2%} of training pixels and {scores[1]:.2%} of test pixels, after {seconds:.0f} s of CPU time"
    )


if __name__ == "__main__":
    main()
