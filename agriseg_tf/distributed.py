"""Helpers that make training on several devices or machines equal to training on one."""

import hashlib
import os

import numpy as np
import tensorflow as tf

from agriseg_tf.errors import UsageError


def get_default_strategy() -> tf.distribute.Strategy:
    """Return the current scope's strategy, or else one for the workers of `TF_CONFIG`, or else for all local GPUs.

    Raises:
        UsageError: If `TF_CONFIG` is set and invalid.
    """
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    if os.environ.get("TF_CONFIG"):
        try:
            return tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(
                f"TF_CONFIG does not describe this worker and its cluster ({error}). Unset it, or write it as "
                '{"cluster": {"worker": ["HOST:PORT", ...]}, "task": {"type": "worker", "index": 0}}.'
            ) from error
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def is_multi_worker(strategy: tf.distribute.Strategy) -> bool:
    """Return True if `strategy` spans a cluster of worker processes."""
    resolver = strategy.cluster_resolver
    return resolver is not None and bool(resolver.cluster_spec().jobs)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Return True if this process is the one that writes files."""
    return not is_multi_worker(strategy) or strategy.extended.should_checkpoint


def is_equal_across_workers(strategy: tf.distribute.Strategy, value: object) -> bool:
    """Return True if `repr(value)` is the same on every worker. Blocks until all workers have called it."""
    if not is_multi_worker(strategy):
        return True
    digest = np.frombuffer(hashlib.sha256(repr(value).encode()).digest(), np.int64)[None]
    all_digests = strategy.gather(strategy.run(lambda: tf.constant(digest)), axis=0)
    return bool(np.all(all_digests.numpy() == digest))


def is_replicated() -> bool:
    """Return True if the caller runs on one of several replicas, and so has only part of each batch."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def compute_global_batch_mean(values: tf.Tensor) -> tf.Tensor:
    """Return the mean of `values` over the first axis and all replicas, whose parts may be unequal or empty."""
    if not is_replicated():
        return tf.reduce_mean(values, 0)
    return _reduce_mean_across_replicas(tf.reduce_sum(values, 0), tf.shape(values)[0])[0]


def apply_synchronized_batch_norm(
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Apply `fused_batch_norm` in training mode, with the same arguments and results, to the global batch."""
    # Subtracting the running mean first avoids catastrophic cancellation between the two moments in float32.
    pivot = tf.stop_gradient(mean)
    x -= pivot
    sums = tf.stack([tf.reduce_sum(x, (0, 1, 2)), tf.reduce_sum(tf.square(x), (0, 1, 2))])
    moments, count = _reduce_mean_across_replicas(sums, tf.reduce_prod(tf.shape(x)[:3]))
    shift, mean_square = tf.unstack(moments)
    batch_variance = tf.maximum(mean_square - tf.square(shift), 0)
    unbiased = batch_variance * count / tf.maximum(count - 1, 1)
    return (
        tf.nn.batch_normalization(x, shift, batch_variance, offset, scale, epsilon),
        pivot + exponential_avg_factor * shift,
        variance + exponential_avg_factor * (unbiased - variance),
    )


def _reduce_mean_across_replicas(total: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the sum of `total` over the replicas divided by the sum of `count`, and the latter."""
    # One all-reduce for both, since its latency dominates its cost.
    packed = tf.concat([tf.reshape(total, [-1]), [tf.cast(count, total.dtype)]], 0)
    packed = tf.distribute.get_replica_context().all_reduce("SUM", packed)
    return tf.reshape(packed[:-1] / packed[-1], total.shape), packed[-1]
