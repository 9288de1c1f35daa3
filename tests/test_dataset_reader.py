import numpy as np
import pandas as pd
import pytest

import kagglekit as kk
from kagglekit import limits
from kagglekit.dataset_reader import read_events

LABEL_TABLE = 'fname,labels\na.wav,"dog,owl"\nb.wav,owl\nc.wav,\n'


@pytest.fixture
def read_text(tmp_path):
    """Return a function that reads CSV text as train.csv, next to train/{a,b,c}.wav."""
    (tmp_path / "train").mkdir()
    for name in "abc":
        (tmp_path / "train" / f"{name}.wav").touch()

    def read_text(text, **options):
        (tmp_path / "train.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return kk.read_dataset(tmp_path / "train.csv", **options)

    return read_text


def list_segments(data):
    return [(clip.file.name, clip.start, clip.end) for clip in data.clips]


@pytest.mark.parametrize(
    "text",
    [
        LABEL_TABLE,
        "\ufeff" + LABEL_TABLE.replace("\n", "\r\n"),
        "fname,labels\na.wav,dog;owl\nb.wav,owl\nc.wav,\n",
        "fname,labels\na,\"['dog', 'owl']\"\nb,['owl']\nc,[]\n",
        "fname,labels\na,['dog' 'owl']\nb,[owl]\nc,[]\n",
        "fname,dog,owl\na.wav,1,1\nb.wav,0,1\nc.wav,0,0\n",
        "fname;dog;owl\na.wav;1,0;TRUE\nb.wav;0;1\nc.wav;0;FALSE\n",
        "My labels;\n;\n FNAME ; Labels\na.wav;dog,owl\n;\nb.wav ; owl\nc.wav;\n\n",
        "sep=;\nfname;labels\na.wav;dog,owl\nb.wav;owl\nc.wav;\n",
        "fname\tlabels\na.wav\tdog,owl\nb.wav\towl\nc.wav\t\n",
        LABEL_TABLE + "b.wav,owl\n",
        ',fname,labels\n0,a.wav,"dog,owl"\n1,b.wav,owl\n2,c.wav,\n',
    ],
)
def test_read_dataset_accepts_equivalent_formats(read_text, tmp_path, text):
    data = read_text(text)
    assert data.classes == ["dog", "owl"]
    assert data.targets.tolist() == [[1, 1], [0, 1], [0, 0]]
    assert [clip.file.path for clip in data.clips] == [tmp_path / "train" / f"{name}.wav" for name in "abc"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LABEL_TABLE.encode("utf-16"), "is not UTF-8"),
        (LABEL_TABLE.replace("dog", "chien é").encode("cp1252"), "is not UTF-8"),
        ("fname,labels\nb.wav,owl\nc.wav,owl\na.wav,dog,owl\n", "Quote cells"),
        ("fname,dog,owl\na.wav,1,0\na.wav,0,1\n", r"a\.wav more than once"),
        ("fname,labels,fold\na.wav,dog,0\na.wav,owl,1\n", r"a\.wav more than once"),
        ("0.5,1.5,owl\n2.5,3.5,wren\n", "has no header"),
        ("a.wav,dog\nb.wav,owl\n", "has no header"),
        ("fname,labels\na.wav,dog\nb.wav,Dog\n", "only in case.*: Dog, dog"),
        ("fname,caf\u00e9,cafe\u0301\na.wav,0,1\n", "only in Unicode form"),
        ('fname,start,end,labels\na.wav,"1,200","1,205",dog\n', "'1,200' could be a decimal or a thousands"),
        ('fname,labels\na.wav,"dog,owl;cat"\n', "mixes commas and semicolons"),
        ("fname,dog,owl\na.wav,1,\nb.wav,,1\n", "empty cells and no zeros"),
        ("fname,dog,owl\na.wav,1,7\n", "7 in column 'owl'.*is not a target"),
        ("fname,labels,fold\na.wav,dog,0.5\n", r"no valid fold number for a\.wav"),
        ("fname,start,end,labels\na.wav,01:30,01:35,dog\n", "segment from '01:30' to '01:35'"),
        ("fname,labels\n", "has no rows"),
        ("", "is empty"),
        (LABEL_TABLE + "Total,\n", "row of totals"),
    ],
)
def test_read_dataset_rejects_ambiguous_tables(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("parameter", "value", "error_type"),
    [
        ("table", 3, TypeError),
        ("audio", 3, TypeError),
        ("id_column", 0, TypeError),
        ("label_column", ["dog", "owl"], TypeError),
        ("classes", "dog", TypeError),
        ("secondary", None, TypeError),
        ("secondary", 2, ValueError),
        ("segment_seconds", -5, ValueError),
        ("weight_column", 1, TypeError),
        ("start_column", True, TypeError),
        ("label_separator", "", ValueError),
        ("label_separator", 1, TypeError),
        ("missing_targets", "zero", ValueError),
        ("events", 3, TypeError),
        ("absences", 3, TypeError),
    ],
)
def test_read_dataset_names_the_invalid_parameter(parameter, value, error_type):
    arguments = {"table": pd.DataFrame({"fname": ["a"], "labels": ["dog"]}), parameter: value}
    with pytest.raises(error_type, match=f"^{parameter}[ =]"):
        kk.read_dataset(**arguments)


def test_read_dataset_keeps_class_names_as_text(read_text):
    data = read_text("fname,labels,rating\na,NA,1\nb,None,4.5\nc,01139490,3\n")
    assert data.classes == ["01139490", "NA", "None"]
    assert data.table.rating.tolist() == [1, 4.5, 3]


def test_read_dataset_orders_and_checks_explicit_classes(read_text):
    assert read_text(LABEL_TABLE, classes=["owl", "cat", "dog"]).targets[:2].tolist() == [[1, 0, 1], [1, 0, 0]]
    with pytest.raises(ValueError, match="not in classes=: dog"):
        read_text(LABEL_TABLE, classes=["owl"])


def test_read_dataset_distinguishes_a_class_from_a_label_column(read_text):
    assert read_text("fname,target,owl\na,1,0\n").classes == ["target", "owl"]
    assert read_text("fname,target,owl\na,7,0\n").classes == ["7"]


def test_read_dataset_weights_or_masks_secondary_labels(read_text):
    text = "filename,primary_label,secondary_labels\na.wav,dog,['owl']\nb.wav,owl,['owl']\n"
    assert read_text(text, secondary=0.25).targets.tolist() == [[1, 0.25], [0, 1]]
    np.testing.assert_array_equal(read_text(text, secondary="mask").targets, [[1, np.nan], [0, 1]])


def test_read_dataset_reads_segments_from_time_columns(read_text):
    data = read_text("fname,start,end,labels\na.wav,0,2.5,dog\na.wav,01:01:00,01:01:05,owl\n")
    assert data.ids == ["a_2.5", "a_3665"]
    assert list_segments(data) == [("a.wav", 0, 2.5), ("a.wav", 3660, 3665)]
    assert read_text("fname,start,end,labels\na.wav,0,5,dog\na.wav,1,5,owl\n").ids == ["a.wav_0_5", "a.wav_1_5"]


def test_read_dataset_accepts_decimal_commas_and_exponents_in_times(read_text):
    data = read_text("fname;start;end;labels\na.wav;0,500;1,200;dog\nb.wav;1e-05;1.2E+03;owl\n")
    assert list_segments(data) == [("a.wav", 0.5, 1.2), ("b.wav", 0.00001, 1200)]


def test_read_dataset_matches_classes_across_unicode_forms(read_text):
    assert read_text("fname,labels\na.wav,cafe\u0301\n", classes=["dog", "caf\u00e9"]).targets.tolist() == [[0, 1]]


def test_read_dataset_reads_segments_from_row_ids(read_text):
    text = "row_id,labels\na_10,dog\nb_15,owl\n"
    assert list_segments(read_text(text)) == [("a.wav", 5, 10), ("b.wav", 10, 15)]
    assert list_segments(read_text(text, segment_seconds=2)) == [("a.wav", 8, 10), ("b.wav", 13, 15)]


@pytest.mark.parametrize(
    ("limit", "message"),
    [("TABLE_BYTES", "GiB for a table"), ("TABLE_ROWS", "limit of 20 rows"), ("CLASSES", "limit of 20 classes")],
)
def test_read_dataset_enforces_the_limits(read_text, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 20)
    with pytest.raises(ValueError, match=message):
        read_text("fname,labels\n" + "".join(f"{index}.wav,c{index}\n" for index in range(100)))


@pytest.mark.parametrize(
    ("table", "shape"),
    [
        ("fat2019/train_curated.csv", (4970, 80)),
        ("fat2019/train_noisy.csv", (19815, 80)),
        ("birdclef/train_soundscapes_labels_2026.csv", (739, 75)),
    ],
)
def test_read_dataset_reads_real_tables_without_keywords(real_data_directory, table, shape):
    assert kk.read_dataset(real_data_directory / table).targets.shape == shape


def test_read_dataset_reads_birdclef_secondary_labels(real_data_directory):
    data = kk.read_dataset(real_data_directory / "birdclef" / "train_metadata_2022_sample.csv")
    assert data.ids[0] == "akepa1/XC27356.ogg"
    assert np.array(data.classes)[data.targets[0] == 1].tolist() == ["akepa1", "iiwi"]


@pytest.mark.parametrize("column", ["group", "src_file", "fsID"])
@pytest.mark.parametrize("labels", [{"labels": ["owl", "owl", "jay"]}, {"jay": [0, 0, 1], "owl": [1, 1, 0]}])
def test_read_dataset_infers_groups_and_folds(column, labels, caplog):
    table = pd.DataFrame({"fname": list("abc"), **labels, column: [7, 8, 7], "kfold": [0, 1, 1]})
    data = kk.read_dataset(table)
    assert data.classes == ["jay", "owl"]
    assert data.groups.tolist() == ["7", "8", "7"]
    assert data.folds.tolist() == [0, 1, 1]
    assert f"column {column!r} gives the groups" in caplog.text
    assert "column 'kfold' gives the folds" in caplog.text
    assert kk.read_dataset(table, group_column=False).groups.tolist() == [""] * 3


@pytest.mark.parametrize(
    ("columns", "expected_classes"),
    [
        ({"group": ["owl", "jay", "toad"]}, ["jay", "owl", "toad"]),
        ({"solo": [1, 0, 1], "group": [0, 1, 0]}, ["solo", "group"]),
        ({"labels": ["owl", "jay", "toad"], "group": ["bird", "bird", "frog"]}, ["jay", "owl", "toad"]),
    ],
)
def test_read_dataset_takes_no_labels_or_taxa_for_groups(columns, expected_classes):
    data = kk.read_dataset(pd.DataFrame({"fname": list("abc"), **columns}))
    assert data.classes == expected_classes
    assert data.groups.tolist() == [""] * 3


def test_read_dataset_expands_the_home_directory(competition_directory, data, monkeypatch):
    monkeypatch.setenv("HOME", str(competition_directory))
    assert kk.read_dataset("~/train.csv").clips == data.clips
    assert kk.read_dataset("~/train.csv", "~/train").clips == data.clips


@pytest.mark.parametrize("column", ["fold", "kfold"])
def test_read_dataset_ignores_folds_if_fold_column_is_false(column):
    table = pd.DataFrame({"fname": ["a.wav", "b.wav"], "dog": [1, 0], "owl": [0, 1], column: [0, 1]})
    data = kk.read_dataset(table, fold_column=False)
    assert data.classes == ["dog", "owl"]
    assert data.folds.tolist() == kk.read_dataset(table.drop(columns=column)).folds.tolist()


@pytest.mark.parametrize("parameter", ["id_column", "label_column"])
def test_read_dataset_rejects_false_for_a_required_column(parameter):
    with pytest.raises(TypeError, match=f"{parameter} must be a column name"):
        kk.read_dataset(pd.DataFrame({"fname": ["a.wav"], "labels": ["dog"]}), **{parameter: False})


@pytest.mark.parametrize(
    ("name", "event_format"), [("a.csv", "csv"), ("a", "raven"), ("a.txt", "raven"), ("a.txt", "audacity")]
)
def test_read_events_accepts_what_write_events_writes_for_no_events(tmp_path, name, event_format):
    no_events = pd.DataFrame(columns=["file", "onset", "offset", "label"])
    events = read_events(kk.write_events(no_events, tmp_path / name, format=event_format))
    assert events.to_csv(index=False).split() == ["id,onset,offset,label"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("fname,labels\na.wav,owl\n", "has no event times"), ("fname,onset,offset,label\na.wav,1,2,\n", "has no class")],
)
def test_read_events_refuses_rows_without_times_or_without_labels(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_events(tmp_path / "table.csv")
