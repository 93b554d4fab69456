"""The calibration error of a model's confidence on `test`, at a temperature of 1 and at one fitted on `val`.

python benchmarks/confidence.py MODEL DATA
"""

import argparse

import agriseg_tf as ag
from agriseg_tf.inference.temperature_scaling import compute_calibration_error, fit_temperature


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    args = parser.parse_args()

    model, data = ag.models.load(args.model), ag.data.load(args.data)
    model.temperature = 1.0
    fitted = fit_temperature(
        (model.scores(frame.image()[None])[0], frame.mask()) for frame in data.frames("val")
    )
    for model.temperature in (1.0, fitted):
        results = [(model.predictor(frame.image()[None]), frame.mask()) for frame in data.frames("test")]
        error = compute_calibration_error(
            (result.labels[0], result.confidence[0], mask) for result, mask in results
        )
        covered_count = sum(not result.confidence.any() for result, _ in results)
        print(
            f"Temperature {model.temperature:.2f}: calibration error {error:.2%}; "
            f"{covered_count} frames classified as covered"
        )


if __name__ == "__main__":
    main()
