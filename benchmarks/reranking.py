"""Cogswell and Batra's table 1 for a trained re-ranker: each class's IoU, for four methods.

    agriseg train DATA -o RUN --model reranker
    python benchmarks/reranking.py RUN DATA

"Best of ten" takes, for each frame, the proposal with the most correct pixels. It needs the masks, so it is an upper
bound for re-ranking and not a method.
"""

import argparse
import time

import numpy as np

from agriseg_cli.startup import start_tensorflow

COLUMNS = "O2P", "Re-ranked", "Best of ten", "Coarse alone"
TIMED_FRAMES = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a run directory or .keras file of the reranker family")
    parser.add_argument("data", help="a dataset directory")
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    start_tensorflow()
    import tensorflow as tf

    import agriseg_tf as ag
    from agriseg_tf.metrics.confusion import (
        compute_class_scores,
        compute_confusion_matrix,
        compute_overall_scores,
    )
    from agriseg_tf.resizing import get_spatial_size

    model, data = ag.models.load(args.model), ag.data.load(args.data)
    if not isinstance(model, ag.models.CoarseReranker):
        parser.error(f"{args.model} is a {model.family} model. Train one with --model reranker.")

    @tf.function(reduce_retracing=True)
    def compute_confusions(inputs: dict, masks: tf.Tensor) -> tf.Tensor:
        outputs, size = model(inputs), get_spatial_size(masks)

        def count_confusion(labels: tf.Tensor) -> tf.Tensor:
            return compute_confusion_matrix(masks, labels, len(model.classes))

        proposals = tf.transpose(outputs["proposals"], (1, 0, 2, 3))
        proposal_confusions = tf.map_fn(
            lambda nodes: count_confusion(model.create_postprocessor(outputs, nodes).compute_labels(size)),
            proposals,
            tf.int64,
        )
        coarse = tf.argmin(tf.image.resize(outputs["unary"], size), -1)
        best = proposal_confusions[tf.argmax(tf.linalg.trace(proposal_confusions))]
        return tf.stack(
            [
                proposal_confusions[0],
                count_confusion(model.create_postprocessor(outputs).compute_labels(size)),
                best,
                count_confusion(coarse),
            ]
        )

    frames = np.stack(
        [compute_confusions(*batch) for batch in model.create_frame_batches(data, args.split, 1)]
    )
    totals = frames.sum(0)
    rows = dict(
        zip(model.classes.names, np.transpose([compute_class_scores(c)["iou"] for c in totals]), strict=True)
    )
    means = {
        title: [compute_overall_scores(counts)[key] for counts in totals]
        for title, key in (("**Mean IoU**", "mean_iou"), ("Pixel accuracy", "pixel_accuracy"))
    }
    print(f"| Class | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for name, scores in (*rows.items(), *means.items()):
        print(
            f"| {name} | {' | '.join('–' if np.isnan(x) else f'{100 * x:.1f}' for x in np.array(scores))} |"
        )

    def compute_gain(indices: np.ndarray) -> float:
        first, reranked = (
            compute_overall_scores(counts)["mean_iou"] for counts in frames[indices, :2].sum(0)
        )
        return 100 * float(reranked - first)

    gains = [
        compute_gain(indices)
        for indices in np.random.default_rng(0).integers(len(frames), size=(500, len(frames)))
    ]
    low, high = np.percentile(gains, (2.5, 97.5))
    print(
        f"\n{len(frames)} {args.split} frames, λ = {model.diversity:.2g}. Re-ranking gains "
        f"{compute_gain(np.arange(len(frames))):.1f} (95% of bootstrap samples of the frames: {low:.1f} to {high:.1f})."
    )

    seconds = []
    for frame in data.frames(args.split)[:: -(-len(frames) // TIMED_FRAMES)]:
        images, start = frame.image()[None], time.perf_counter()
        model.predict_on_batch(images)
        seconds.append(time.perf_counter() - start)
    print(
        f"One image, from pixels to labels: {np.median(seconds):.2f} s (median; the first took {seconds[0]:.1f} s)."
    )


if __name__ == "__main__":
    main()
