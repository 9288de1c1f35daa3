"""The score and the CPU time of one fold of a recipe: python benchmarks/recipe.py TABLE FOLD [KEYWORD=VALUE ...]"""

import sys
import tempfile
import time

import kagglekit as kk
from kagglekit.cli_arguments import parse_value


def measure_fold(table, fold, keywords):
    data = kk.read_dataset(table)
    with tempfile.TemporaryDirectory() as directory:
        start_seconds = time.process_time()
        model = kk.train(data, only_folds=fold, **{"out": directory} | keywords)
        cpu_minutes = (time.process_time() - start_seconds) / 60
        for metric in (kk.metrics.accuracy, kk.metrics.lwlrap):
            print(f"{metric.__name__} {metric(model.oof_truth, model.oof):.4f}")
        print(f"{cpu_minutes:.1f} CPU minutes: {model.members[0].recipe.describe()}")


if __name__ == "__main__":
    assignments = [argument.split("=", 1) for argument in sys.argv[3:]]
    measure_fold(sys.argv[1], int(sys.argv[2]), {name: parse_value(text) for name, text in assignments})
