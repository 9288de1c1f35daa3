"""Compare training on events with training on tags only, on one fold.

    python benchmarks/event_training.py LABELS EVENTS [--fold 0] [--models TAGS_RUN EVENTS_RUN]

LABELS is a label table with a `fold` column, beside its audio, and EVENTS is the event table of the same clips. Both
models get the default recipe. --models evaluates two finished runs of that fold instead.

Segment F1 is measured on the held-out clips whose tags all have events. Each model gets one threshold for all
classes, and no smoothing. Each half of those clips is scored at the threshold that is best on the other half.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import kagglekit as kk

SEGMENT_SECONDS = 0.2
THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def select_fully_annotated_clips(data):
    """Return the clips in which every positive class has an event. That includes the clips with no class."""
    timed_class_counts = data.events.groupby("id")["label"].nunique().reindex(data.ids, fill_value=0)
    return data[timed_class_counts.to_numpy() == (data.targets > 0).sum(axis=1)]


def compute_segment_f1(data, events, average="micro"):
    """Return the segment F1 of those `events` that lie in the clips of `data`."""
    events = events[events["file"].isin(data.ids)]
    return kk.metrics.segment_f1(data.events, events, segment_seconds=SEGMENT_SECONDS, average=average)


def evaluate_detections(model, data):
    """Return the cross-fitted segment F1, and the thresholds that the two halves of `data` select."""
    # The attachments hold the event settings, which train fits on these same clips.
    model = replace(model, attachments={})
    events_by_threshold = {threshold: kk.detect_events(model, data, thresholds=threshold) for threshold in THRESHOLDS}
    halves = [data[0::2], data[1::2]]
    thresholds = []
    parts = []
    for fitted_half, scored_half in (halves, halves[::-1]):
        f1_scores = [compute_segment_f1(fitted_half, events) for events in events_by_threshold.values()]
        thresholds.append(THRESHOLDS[np.argmax(f1_scores)])
        events = events_by_threshold[thresholds[-1]]
        parts.append(events[events["file"].isin(scored_half.ids)])
    events = pd.concat(parts)
    return {
        "segment F1": compute_segment_f1(data, events),
        "macro segment F1": compute_segment_f1(data, events, average="macro"),
        "segment F1 at 0.5": compute_segment_f1(data, events_by_threshold[0.5]),
        "thresholds": thresholds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels")
    parser.add_argument("events")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--models", nargs=2, metavar=("TAGS_RUN", "EVENTS_RUN"))
    options = parser.parse_args()

    tag_data = kk.read_dataset(options.labels)
    event_data = kk.read_dataset(options.labels, events=options.events)
    held_out = tag_data[tag_data.folds == options.fold]
    annotated = select_fully_annotated_clips(event_data[event_data.folds == options.fold])
    print(f"{len(held_out)} held-out clips, of which {len(annotated)} have known times: {len(annotated.events)} events")

    for index, (name, data) in enumerate({"tags only": tag_data, "events": event_data}.items()):
        with tempfile.TemporaryDirectory() as directory:
            if options.models:
                model = kk.load(options.models[index])
            else:
                start_seconds = time.process_time()
                model = kk.train(data, out=Path(directory, "run"), only_folds=options.fold)
                print(f"{name}: trained in {time.process_time() - start_seconds:.0f} CPU-seconds")
            # Events may add classes to a clip, so both models are scored against the label table.
            scores = model.oof.loc[held_out.ids, held_out.classes].to_numpy()
            results = {"lwlrap": kk.metrics.lwlrap(held_out.targets, scores)}
            results |= evaluate_detections(model, annotated)
            print(f"{name}: {model.members[0].recipe.describe()}")
            print(", ".join(f"{key} {np.round(value, 3)}" for key, value in results.items()), flush=True)


if __name__ == "__main__":
    main()
