"""Stages: the frozen steps before a model's network, which `fit` does not train.

A stage runs only if the network requests an entry that the batch lacks. A data loader that supplies a stage's output
from the cache therefore skips that stage, and the model is the same in both cases.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf


@dataclass(frozen=True, eq=False)
class Stage:
    """A function from some entries of a batch to others.

    Attributes:
        outputs, inputs: The names of the entries.
        compute: Maps the inputs to a tensor, or to a dict if there are several outputs.
        settings, layers: Everything besides the inputs that the result depends on. They form the cache key.
        is_cached: Whether data loaders store the outputs in the cache.
        dynamic_shape: Whether one trace serves all image sizes, for stages whose tracing is expensive.
        low_precision: A faster stage with nearly the same result. It is used for training, never for prediction.
    """

    outputs: tuple[str, ...]
    compute: Callable[..., Any]
    inputs: tuple[str, ...] = ("images",)
    settings: object = None
    layers: tuple[keras.Layer, ...] = ()
    is_cached: bool = False
    dynamic_shape: bool = False
    low_precision: Stage | None = None

    def run(self, *inputs: Any) -> dict[str, Any]:
        """Compute the outputs, by name, from batched `inputs`."""
        result = self.compute(*inputs)
        return result if len(self.outputs) > 1 else {self.outputs[0]: result}

    def run_unbatched(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Compute the outputs, by name, for one frame. Neither `inputs` nor the results have a batch axis."""
        batch = [tf.constant(array[None]) for array in inputs]
        if self.dynamic_shape:
            specs = (tf.TensorSpec((1, None, None, tensor.shape[-1]), tensor.dtype) for tensor in batch)
            results = self._graph_function.get_concrete_function(*specs)(*batch)
        else:
            results = (self._graph_function if self.is_cached else self.run)(*batch)
        return {name: tensor[0].numpy() for name, tensor in results.items()}

    @functools.cached_property
    def _graph_function(self) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(self.run, reduce_retracing=True, autograph=False)


def find_producer_stage(stages: Sequence[Stage], name: str) -> Stage:
    """Return the first of `stages` that outputs the entry `name`.

    Raises:
        KeyError: If there is none.
    """
    for stage in stages:
        if name in stage.outputs:
            return stage
    raise KeyError(f"The batch lacks '{name}'. Pass images, or a batch from this model's `batches`.")


class LazyBatch(dict):
    """A batch that computes a missing entry on access, by running the stage that outputs it."""

    def __init__(self, stages: Sequence[Stage], sample: Mapping[str, Any]) -> None:
        super().__init__(sample)
        self._stages = stages

    def __missing__(self, name: str) -> Any:
        stage = find_producer_stage(self._stages, name)
        self.update(stage.run(*(self[input_name] for input_name in stage.inputs)))
        return self[name]
