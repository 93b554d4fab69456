"""The default optimizers, Adam and Muon, with a learning rate that warms up and then anneals over `fit`."""

import math
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

_WARM_UP_FRACTION = 0.04
_FINAL_FACTOR = 0.01
# An optimizer that is not built has only the step count, the learning rate and the schedule's span.
_UNBUILT_VARIABLE_COUNT = 3
# The root mean square of Muon's update, relative to the learning rate. Adam's is about the same.
_MUON_UPDATE_RMS = 0.3
_MIN_MUON_DIMENSION = 16
# The odd polynomial of degree 5 that raises small singular values fastest, and how often it is applied.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.775, 2.0315), 3


@keras.saving.register_keras_serializable(package="agriseg_tf")
class AnnealedAdam(keras.optimizers.Adam):
    """Adam with a linear warm-up and a cosine decay, which apply once `set_schedule` has been called.

    `learning_rate` is the peak rate. It remains a variable, so callbacks that assign it work.
    """

    def __init__(self, learning_rate: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self._span = self.add_variable((2,), name="span", aggregation="only_first_replica")
        # Keras would track tensors and dicts that are attributes of the optimizer itself as its state.
        self._untracked = SimpleNamespace(learning_rate=None, corrected_rate=None, slots={})

    def set_schedule(self, steps: int, start: int | None = None) -> None:
        """Spread the warm-up and the decay over a range of steps.

        Args:
            steps: The length of the range.
            start: Its first step. By default the current step, or the previous start if that schedule is unfinished.
        """
        if start is None:
            current_step, (previous_start, previous_end) = int(self.iterations.numpy()), self._span.numpy()
            is_unfinished = current_step < min(previous_end, previous_start + steps)
            start = previous_start if is_unfinished else current_step
        self._span.assign([float(start), float(start + steps)])

    def load_own_variables(self, store: Any) -> None:
        # An optimizer that never took a step saved no moments, and Keras would then skip its other variables too.
        if len(store.keys()) != _UNBUILT_VARIABLE_COUNT:
            return super().load_own_variables(store)
        for index, variable in enumerate(self.variables[:_UNBUILT_VARIABLE_COUNT]):
            variable.assign(store[str(index)])

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Create a slot, such as "momentum", and index it by its variable for `update_step`."""
        slot = super().add_variable_from_reference(reference_variable, name=name, initializer=initializer)
        variable = getattr(reference_variable, "value", None)
        variable = variable if isinstance(variable, tf.Variable) else reference_variable
        # `update_step` receives each replica's copy of a distributed variable.
        for copy in tf.distribute.get_strategy().experimental_local_results(variable):
            self._untracked.slots[copy.ref(), name] = slot
        return slot

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        start, end = tf.unstack(self._span.value)
        step = tf.cast(self.iterations, tf.float32) + 1
        progress = tf.minimum((step - start) / tf.maximum(end - start, 1), 1)
        decay = (1 + tf.cos(math.pi * progress)) / 2 + _FINAL_FACTOR
        factor = tf.minimum(progress / _WARM_UP_FRACTION, decay)
        # Computed once here, because `update_step` is traced for every variable.
        self._untracked.learning_rate = self.learning_rate * tf.where(end > start, factor, 1.0)
        bias_correction = tf.sqrt(1 - tf.pow(self.beta_2, step)) / (1 - tf.pow(self.beta_1, step))
        self._untracked.corrected_rate = self._untracked.learning_rate * bias_correction
        super().apply(grads, trainable_variables)

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        if self.amsgrad:
            return super().update_step(gradient, variable, self._untracked.learning_rate)
        # One fused op traces and runs faster than Keras's twenty for each variable.
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._untracked.slots[variable.ref(), "momentum"].handle,
            v=self._untracked.slots[variable.ref(), "velocity"].handle,
            beta1_power=0.0,
            beta2_power=0.0,
            lr=self._untracked.corrected_rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


@keras.saving.register_keras_serializable(package="agriseg_tf")
class AnnealedMuon(AnnealedAdam):
    """`AnnealedAdam`, except that convolution kernels are updated with their orthogonalized momentum.

    A few singular directions dominate a kernel's gradient, and under Adam they limit the rate for all the others.

    Reference:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        matrix_shape = math.prod(variable.shape[:-1]), math.prod(variable.shape[-1:])
        if len(variable.shape) != 4 or min(matrix_shape) < _MIN_MUON_DIMENSION:
            return super().update_step(gradient, variable, learning_rate)
        # Muon reuses Adam's first moment, so both optimizers store the same variables.
        slot = self._untracked.slots[variable.ref(), "momentum"]
        momentum = self.beta_1 * slot + (1 - self.beta_1) * gradient
        self.assign(slot, momentum)
        nesterov_momentum = tf.reshape(self.beta_1 * momentum + (1 - self.beta_1) * gradient, matrix_shape)
        scale = self._untracked.learning_rate * _MUON_UPDATE_RMS * math.sqrt(max(matrix_shape))
        self.assign_sub(variable, tf.reshape(orthogonalize_matrix(nesterov_momentum, scale), variable.shape))


def orthogonalize_matrix(matrix: tf.Tensor, scale: float | tf.Tensor = 1.0) -> tf.Tensor:
    """Approximately orthogonalize a matrix by Newton-Schulz iteration.

    The iteration runs on the smaller of the two Gram matrices, which halves the work.

    Args:
        matrix: A float32 tensor of rank 2 with a static shape.
        scale: The target singular value.

    Returns:
        A matrix with the same singular vectors. Singular values above 1/50 of the largest become about `scale`.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
    norm = tf.norm(gram) + 1e-18
    gram, identity, (a, b, c) = gram / norm, tf.eye(gram.shape[0]), _NEWTON_SCHULZ_COEFFICIENTS
    product = polynomial = a * identity + gram @ (b * identity + c * gram)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = a * identity + gram @ (b * identity + c * gram)
        product @= polynomial
    product *= scale * tf.math.rsqrt(norm)
    return matrix @ product if is_tall else product @ matrix
