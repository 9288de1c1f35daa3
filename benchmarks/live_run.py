"""The cost of live validation and callbacks: the default recipe on one fold of ESC-10, in CPU time.

Usage: python benchmarks/live_run.py BASELINE_CHECKOUT

BASELINE_CHECKOUT is a checkout of kagglekit that validates only after the last epoch, and whose default recipe is the
same. The two versions run alternately, each time in a new process.
"""

import json
import sys
import time
from pathlib import Path

from common import DATA_DIRECTORY, REPOSITORY_ROOT, USE_PRETRAINED, create_temporary_directory, run_python, scale_count

import kagglekit as kk

EPOCH_COUNT = 6
REPETITION_COUNT = 2


def measure_run(is_live):
    data = kk.read_dataset(DATA_DIRECTORY / "esc10" / "labels.csv")
    rows = []
    keywords = {"only_folds": int(data.folds.min()), "pretrained": USE_PRETRAINED, "devices": "cpu"}
    with create_temporary_directory() as directory:
        kk.train(data, out=Path(directory, "warm-up"), epochs=1, **keywords)  # It fills the feature cache.
        if is_live:
            keywords["callbacks"] = [rows.append]
        start_time = time.process_time()
        model = kk.train(data, out=Path(directory, "model"), epochs=scale_count(EPOCH_COUNT), **keywords)
        seconds = time.process_time() - start_time
        validation_count = sum(row["valid_score"] > 0 for row in rows)
        print(json.dumps({"seconds": seconds, "validations": validation_count, "oof": model.oof.to_numpy().tolist()}))


def compare_runs(baseline_checkout):
    results = {"baseline": [], "live": []}
    for _ in range(REPETITION_COUNT):
        for name, checkout in (("baseline", baseline_checkout), ("live", REPOSITORY_ROOT)):
            output = run_python(__file__, "--run", name, environment={"PYTHONPATH": str(checkout)})
            results[name].append(json.loads(output))
    totals = {}
    for name, runs in results.items():
        totals[name] = sum(run["seconds"] for run in runs)
        print(f"RESULT {name}: {', '.join(f'{run["seconds"]:.1f}' for run in runs)} CPU-s")
    is_identical = all(run["oof"] == results["baseline"][0]["oof"] for run in results["live"])
    print(
        f"RESULT live / baseline: {totals['live'] / totals['baseline']:.3f}, with "
        f"{results['live'][0]['validations']} validated epochs; identical predictions: {is_identical}"
    )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--run":
        measure_run(is_live=sys.argv[2] == "live")
    elif len(sys.argv) == 2:
        compare_runs(Path(sys.argv[1]).resolve())
    else:
        sys.exit(__doc__)
