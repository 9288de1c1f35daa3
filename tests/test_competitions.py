"""Each competition, as a small generated copy of its files, is read, trained on and submitted without options."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit.demo import RATE, SOUNDS, synthesize
from kagglekit.postprocessing import Postprocessing, save_postprocessing
from kagglekit.postprocessing_selection import fit_threshold
from kagglekit.submission_layouts import SubmissionLayout

BIRDS = ["wren", "akiapo", "owl", "iiwi"]
CLIP_COUNT = 12


def write_sounds(path, sound_indices, seconds=1.0):
    """Write one segment of `seconds` for each of `sound_indices`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(path.name.encode()))
    segments = [synthesize([list(SOUNDS)[index % len(BIRDS)]], seconds, rng) for index in sound_indices]
    soundfile.write(path, np.concatenate(segments), RATE)


def write_clips(directory, names, seconds=1.0):
    for index, name in enumerate(names):
        write_sounds(directory / name, [index], seconds)
    return names


def write_table(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def repeat_classes(classes):
    return [classes[index % len(classes)] for index in range(CLIP_COUNT)]


def train_model(directory, table, **options):
    data = kk.read_dataset(table, **options)
    return kk.train(data, TINY_RECIPE, network=SmallNetwork, out=directory / "model", epochs=3)


def submit_model(model, directory, **options):
    """Return the written file as text, indexed by its first column."""
    report = kk.submit(model, directory, out=directory / "out.csv", time_limit=600, precision="fp32", **options)
    assert report.fallback_ids == []
    assert report.members_used == len(model.members)
    table = pd.read_csv(report.path, dtype=object, na_filter=False)
    assert list(table.columns) == list(pd.read_csv(directory / "sample_submission.csv").columns)
    return table.set_index(table.columns[0])


def predict_scores(model, audio, **options):
    scores = kk.predict(model, audio, precision="fp32", **options)
    assert len(scores.round(6).drop_duplicates()) == len(scores)  # Otherwise a comparison would miss swapped rows.
    return scores


def fit_model_threshold(model):
    return fit_threshold(model.oof_truth.to_numpy(), model.oof.to_numpy())


def list_detections(scores, threshold):
    rankings = [row[row >= threshold].sort_values(ascending=False).index for _, row in scores.iterrows()]
    return [" ".join(ranking) or "nocall" for ranking in rankings]


def assert_scores_equal(written, expected):
    np.testing.assert_allclose(np.asarray(written, float), np.asarray(expected), atol=1e-6)


def write_birdclef_training_set(directory, table_name, classes=BIRDS):
    labels = repeat_classes(classes)
    names = write_clips(directory / "train_audio", [f"{label}/XC{index}.ogg" for index, label in enumerate(labels)])
    secondary_labels = [str([classes[1]])] + ["[]"] * (CLIP_COUNT - 1)
    return write_table(directory / table_name, primary_label=labels, secondary_labels=secondary_labels, filename=names)


def test_submit_writes_freesound_2018(tmp_path):
    classes = ["Laughter", "Hi-hat", "Flute", "Bass_drum"]
    names = write_clips(tmp_path / "audio_train", [f"{index:08x}.wav" for index in range(CLIP_COUNT)])
    table = write_table(tmp_path / "train.csv", fname=names, label=repeat_classes(classes), manually_verified=1)
    test_names = write_clips(tmp_path / "audio_test", ["c.wav", "a.wav", "b.wav"])
    write_table(tmp_path / "sample_submission.csv", fname=test_names, label="Laughter Hi-Hat Flute")
    model = train_model(tmp_path, table)
    assert sorted(model.classes) == sorted(classes)
    scores = predict_scores(model, tmp_path / "audio_test")
    expected = [(name, " ".join(scores.loc[name].nlargest(3).index)) for name in test_names]
    assert list(submit_model(model, tmp_path).label.items()) == expected


def test_submit_writes_freesound_2019(tmp_path):
    names = write_clips(tmp_path / "train_curated", [f"{index:08x}.wav" for index in range(CLIP_COUNT)])
    labels = repeat_classes(["Bark", "Meow,Purr", "Purr", "Bark,Meow"])
    table = write_table(tmp_path / "train_curated.csv", fname=names, labels=labels)
    test_names = write_clips(tmp_path / "test", ["b.wav", "a.wav"])
    write_table(tmp_path / "sample_submission.csv", fname=test_names, Purr=0, Bark=0, Meow=0)
    model = train_model(tmp_path, table)
    scores = predict_scores(model, tmp_path / "test")
    assert_scores_equal(submit_model(model, tmp_path), scores.loc[test_names, ["Purr", "Bark", "Meow"]])


def test_submit_writes_speech_commands(tmp_path):
    labels = repeat_classes(["yes", "no", "up", "down"])
    write_clips(tmp_path / "train/audio", [f"{label}/{index:08x}_nohash_0.wav" for index, label in enumerate(labels)])
    test_names = write_clips(tmp_path / "test/audio", [f"clip_{index:09x}.wav" for index in (44, 12, 3)])
    write_table(tmp_path / "sample_submission.csv", fname=test_names, label="silence")
    model = train_model(tmp_path, tmp_path / "train/audio")
    assert model.classes == ["down", "no", "up", "yes"]
    expected = predict_scores(model, tmp_path / "test/audio").idxmax(axis=1)[test_names]
    assert list(submit_model(model, tmp_path).label.items()) == list(expected.items())


def test_submit_writes_cornell_2020(tmp_path):
    labels = repeat_classes(BIRDS)
    names = [f"XC{index}.mp3" for index in range(CLIP_COUNT)]
    write_clips(tmp_path / "train_audio", [f"{label}/{name}" for label, name in zip(labels, names, strict=True)])
    table = write_table(tmp_path / "train.csv", rating=4, ebird_code=labels, filename=names, species="A bird")
    write_sounds(tmp_path / "test_audio/0a997dff.mp3", [0, 1], 5)
    write_sounds(tmp_path / "test_audio/41e6fe65.mp3", [2], 3)
    row_ids = ["site_1_0a997dff_5", "site_1_0a997dff_10", "site_3_41e6fe65"]
    write_table(tmp_path / "sample_submission.csv", row_id=row_ids, birds="nocall")
    model = train_model(tmp_path, table, label_column="ebird_code")
    segment_scores = predict_scores(model, tmp_path / "test_audio/0a997dff.mp3", segment_seconds=5)
    scores = pd.concat([segment_scores, predict_scores(model, tmp_path / "test_audio/41e6fe65.mp3")])
    written = submit_model(model, tmp_path)
    assert list(written.index) == row_ids
    assert list(written.birds) == list_detections(scores, fit_model_threshold(model))


@pytest.fixture(scope="module")
def birdclef_2021(tmp_path_factory):
    """The directory, a model trained on its soundscapes, and that model's scores for the sample's rows."""
    directory = tmp_path_factory.mktemp("birdclef")
    rows = []
    for audio_id in range(4):
        write_sounds(directory / f"train_soundscapes/{audio_id}_COR_2019090{audio_id + 1}.ogg", range(4), 5)
        for index, birds in enumerate(["owl", "wren", "owl wren", "nocall"]):
            seconds = 5 * (index + 1)
            rows.append((f"{audio_id}_COR_{seconds}", "COR", audio_id, seconds, birds))
    table = directory / "train_soundscape_labels.csv"
    pd.DataFrame(rows, columns=["row_id", "site", "audio_id", "seconds", "birds"]).to_csv(table, index=False)
    write_sounds(directory / "test_soundscapes/11_XYZ_20170701.ogg", [0, 1], 5)
    write_sounds(directory / "test_soundscapes/12_XYZ_20170702.ogg", [2, 3], 5)
    row_ids = ["11_XYZ_5", "11_XYZ_10", "12_XYZ_5", "12_XYZ_10"]
    write_table(directory / "sample_submission.csv", row_id=row_ids, birds="nocall")
    model = train_model(directory, table, label_column="birds")
    return directory, model, predict_scores(model, directory / "test_soundscapes", segment_seconds=5)


def test_submit_writes_birdclef_2021(birdclef_2021):
    directory, model, scores = birdclef_2021
    assert model.classes == ["owl", "wren"]
    written = submit_model(model, directory)
    assert list(written.index) == ["11_XYZ_5", "11_XYZ_10", "12_XYZ_5", "12_XYZ_10"]
    assert list(written.birds) == list_detections(scores, fit_model_threshold(model))


def test_submit_prefers_stored_thresholds_and_takes_audio_in_memory(birdclef_2021, tmp_path):
    directory, model, scores = birdclef_2021
    thresholds = scores.median()
    copy = kk.blend([model], out=tmp_path / "copy")
    copy = save_postprocessing(copy, Postprocessing(thresholds=dict(thresholds)), out_of_fold=None)
    (tmp_path / "sample_submission.csv").write_bytes((directory / "sample_submission.csv").read_bytes())
    audio = {path.name: soundfile.read(path) for path in (directory / "test_soundscapes").iterdir()}
    written = submit_model(copy, tmp_path, audio=audio, networks=[SmallNetwork])
    assert list(written.birds) == list_detections(scores, thresholds)


@pytest.mark.parametrize("has_layout", [False, True])
def test_bundle_carries_the_layout_and_the_out_of_fold_threshold(birdclef_2021, tmp_path, caplog, has_layout):
    directory, model, scores = birdclef_2021
    code_path = tmp_path / "code.py"
    code_path.write_text("from support import SmallNetwork\nnetworks = [SmallNetwork]\n")
    threshold = float(np.median(scores)) if has_layout else fit_model_threshold(model)
    layout = SubmissionLayout("threshold", threshold=threshold) if has_layout else None
    dataset_directory, _ = kk.bundle(
        model, out=tmp_path / "upload", user="name", competition="birdclef-2026", code=code_path, layout=layout
    )
    report = kk.submit(dataset_directory, directory, out=tmp_path / "out.csv", precision="fp32", code=code_path)
    assert_scores_equal(report.scores, scores)
    assert list(report.predictions.birds) == list_detections(scores, threshold)
    assert "Threshold: the default" not in caplog.text


def test_submit_writes_birdclef_2022_from_a_stub(tmp_path):
    table = write_birdclef_training_set(tmp_path, "train_metadata.csv")
    scored_birds = ["akiapo", "iiwi", "owl"]
    (tmp_path / "scored_birds.json").write_text(json.dumps(scored_birds))
    write_sounds(tmp_path / "test_soundscapes/soundscape_453.ogg", [0, 1], 5)
    write_sounds(tmp_path / "test_soundscapes/soundscape_7.ogg", [2, 3], 5)
    stub_ids = ["soundscape_100_akiapo_5", "soundscape_100_iiwi_5"]
    write_table(tmp_path / "sample_submission.csv", row_id=stub_ids, target=False)
    model = train_model(tmp_path, table)
    scores = predict_scores(model, tmp_path / "test_soundscapes", segment_seconds=5)
    threshold = fit_model_threshold(model)
    expected = {
        f"{stem}_{bird}_{end}": str(scores.loc[f"{stem}_{end}", bird] >= threshold)
        for stem in ("soundscape_453", "soundscape_7")
        for end in (5, 10)
        for bird in scored_birds
    }
    assert submit_model(model, tmp_path).target.to_dict() == expected


@pytest.mark.parametrize("table_name", ["train_metadata.csv", "train.csv"], ids=["2023", "2026"])
def test_submit_writes_a_later_birdclef_from_a_stub(tmp_path, table_name):
    classes = ["1139490", "47158son01", "owl", "wren"] if table_name == "train.csv" else BIRDS
    table = write_birdclef_training_set(tmp_path, table_name, classes)
    write_sounds(tmp_path / "test_soundscapes/BC_Test_0002_S05_20250227.ogg", [0, 1, 2], 5)
    stub_ids = [f"soundscape_8358733_{end}" for end in (5, 10, 15)]
    write_table(tmp_path / "sample_submission.csv", row_id=stub_ids, **dict.fromkeys(classes, 0.25))
    model = train_model(tmp_path, table)
    scores = predict_scores(model, tmp_path / "test_soundscapes", segment_seconds=5)
    written = submit_model(model, tmp_path)
    assert list(written.index) == [f"BC_Test_0002_S05_20250227_{end}" for end in (5, 10, 15)]
    assert_scores_equal(written, scores[classes])


def test_submit_writes_rainforest(tmp_path):
    ids = [f"00{index:x}bec244" for index in range(CLIP_COUNT)]
    write_clips(tmp_path / "train", [f"{name}.flac" for name in ids], 2)
    species = [0, 1, 2, 10]
    events = {"songtype_id": 1, "t_min": 0.25, "f_min": 900.0, "t_max": 1.5, "f_max": 3000.0}
    table = write_table(tmp_path / "train_tp.csv", recording_id=ids, species_id=repeat_classes(species), **events)
    test_names = write_clips(tmp_path / "test", ["003bc2cb2.flac", "000316da7.flac"], 2)
    test_ids = [name.removesuffix(".flac") for name in test_names]
    write_table(tmp_path / "sample_submission.csv", recording_id=test_ids, **{f"s{number}": 0 for number in species})
    model = train_model(tmp_path, table, label_column="species_id")
    written = submit_model(model, tmp_path)
    assert list(written.index) == test_ids
    assert_scores_equal(written, predict_scores(model, tmp_path / "test").loc[test_names, list(map(str, species))])


def test_submit_writes_nips4b(tmp_path):
    names = write_clips(tmp_path / "train", [f"nips4b_birds_trainfile{index:03}.wav" for index in range(CLIP_COUNT)])
    classes = ["Sylcan_song", "Aegcau_call", "Turmer_call", "Erirub_call"]
    targets = {name: [int(label == name) for label in repeat_classes(classes)] for name in classes}
    table = write_table(tmp_path / "train.csv", Filename=names, **targets)
    test_names = write_clips(tmp_path / "test", ["nips4b_birds_testfile0001.wav", "nips4b_birds_testfile0002.wav"])
    file_ids = [f"{name}_classnumber_{number}" for name in test_names for number in (1, 2, 3, 4)]
    write_table(tmp_path / "sample_submission.csv", ID=file_ids, Probability=0)
    model = train_model(tmp_path, table)
    written = submit_model(model, tmp_path)
    assert list(written.index) == file_ids
    assert_scores_equal(written.Probability, predict_scores(model, tmp_path / "test")[classes].to_numpy().ravel())
