import pandas as pd
import pytest
from support import write_audio, write_sample_submission

import kagglekit as kk
from kagglekit.kaggle_competition import read_competition
from kagglekit.kaggle_test_audio import list_audio_locations


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["audio_test", "audio_train", "latest"], ["audio_test"]),
        (["old_test", "test"], ["test"]),
        (["example_test_audio", "train_test_audio"], []),
    ],
)
def test_list_audio_locations_accepts_the_word_later_in_a_name(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).mkdir()
    assert [path.name for path in list_audio_locations(tmp_path, "test")] == expected


@pytest.mark.parametrize(
    ("file_seconds", "row_count", "argument", "expected_seconds"),
    [
        (60, 12, None, 5),
        (60, 12, 5, 5),
        (57, 12, None, 5),
        (10.01, 4, None, 2.5),
        (12, 12, None, 1),
        (6, 12, None, 0.5),
    ],
)
@pytest.mark.parametrize("stems", ["a", "ab"])
def test_read_competition_measures_segments_that_ids_count(
    tmp_path, stems, file_seconds, row_count, argument, expected_seconds
):
    audio = {stem: ([0.0] * round(1000 * file_seconds), 1000) for stem in stems}
    ids = [f"{stem}_{number}" for stem in stems for number in range(1, row_count + 1)]
    competition = read_competition(write_sample_submission(tmp_path, ids), argument, audio=audio)
    assert list(competition.rows) == ids
    clip = competition.rows["a_3"]
    assert (clip.start, clip.end) == (2 * expected_seconds, 3 * expected_seconds)


def test_write_submission_maps_the_ids_of_predict_to_ids_that_count(tmp_path):
    for stem in "ab":
        write_audio(tmp_path / "test" / f"{stem}.wav", 4)
    write_sample_submission(tmp_path, ["a_1", "a_2", "b_1", "b_2"], ["owl"])
    scores = pd.DataFrame({"owl": [0.1, 0.2, 0.3, 0.4]}, index=["a_2", "a_4", "b_2", "b_4"])
    path = kk.write_submission(scores, tmp_path, out=tmp_path / "out.csv")
    assert pd.read_csv(path).owl.tolist() == [0.1, 0.2, 0.3, 0.4]


def test_read_competition_derives_undated_ids_from_a_stub(tmp_path):
    (tmp_path / "sample_submission.csv").write_text("row_id,birds\n1_SSW_5,nocall\n1_SSW_10,nocall\n")
    write_audio(tmp_path / "test_soundscapes" / "7_COR_20190904.wav", 10)
    assert list(read_competition(tmp_path, classes=["owl"]).rows) == ["7_COR_5", "7_COR_10"]


def test_read_competition_takes_the_clips_of_a_dataset_with_the_ids_of_the_sample(tmp_path):
    table = pd.DataFrame({"fname": ["a", "a"], "start": [0, 1], "end": [1, 4], "label": ["dog", "owl"]})
    data = kk.read_dataset(table, audio={"a": ([0.0] * 4000, 1000)})
    competition = read_competition(write_sample_submission(tmp_path, data.ids[::-1]), audio=data)
    assert list(competition.rows.values()) == data.clips[::-1]
