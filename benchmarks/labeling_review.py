"""How many wrong answers the review page shows among its first tenth.

    python benchmarks/labeling_review.py DATA [--split train] [--every 1] [--answers 1000] [--seeds 3]

The simulated user of labeling_users.py answers the page's questions about the frames of one split. A random 5% of the
answers get a uniformly random wrong class when they are given, so they also affect the later questions.
"""

import argparse
import functools
import time

import numpy as np
from labeling_users import SimulatedAnswerer

import agriseg_tf as ag
from agriseg_tf.teaching.linear_probe import create_feature_reader

WRONG_FRACTION = 0.05
SHOWN_FRACTION = 0.1


def measure_review(frames, read_features, class_count, answer_count, seed):
    """Return the number of wrong answers in the first tenth and in total, and the CPU seconds of the ranking."""
    wrong_count = round(WRONG_FRACTION * answer_count)
    wrong_answers = np.random.default_rng([seed, 1]).choice(answer_count, wrong_count, replace=False)
    user = SimulatedAnswerer(frames, read_features, class_count, seed, wrong_answers.tolist())
    for _ in user:
        if user.answer_count == answer_count:
            break
    start_time = time.process_time()
    scores = user.strategy.score_examples()
    seconds = time.process_time() - start_time
    is_wrong = [
        user.labels[frame][y, x] != user.masks[frame][y, x] for frame, y, x in sorted(scores, key=scores.get)
    ]
    return sum(is_wrong[: round(SHOWN_FRACTION * answer_count)]), sum(is_wrong), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split", default="train")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth frame")
    parser.add_argument("--answers", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    dataset, read_features = ag.data.load(args.data), functools.cache(create_feature_reader())
    frames = dataset.frames(args.split)[:: args.every]
    print(
        f"{len(frames)} frames\n\n| Seed | Wrong answers shown first | Of | Seconds to rank |\n|--:|--:|--:|--:|"
    )
    for seed in range(args.seeds):
        shown_count, wrong_count, seconds = measure_review(
            frames, read_features, len(dataset.classes), args.answers, seed
        )
        print(f"| {seed} | {shown_count} | {wrong_count} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
