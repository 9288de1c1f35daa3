import pandas as pd
import pytest

import kagglekit as kk
from kagglekit.tables import read_table


@pytest.mark.parametrize(
    ("text", "expected_columns"),
    [
        (
            '# Made today\n# a=2, b=2, c=3\n# YTID, start_seconds, labels\nx, 0.000, "a,b"\n',
            "YTID start_seconds labels",
        ),
        ("# clip,sound\na.wav,owl\n", "clip sound"),
        ("# by me, today\nclip,sound\na.wav,owl\n", "clip sound"),
        ("# id, label\n" * 40 + "fname,labels\na.wav,owl\n", "fname labels"),
        ("#,fname,labels\n1,a.wav,owl\n", "fname labels"),
        ("clip,sound\na.wav,file\n", "clip sound"),
    ],
)
def test_read_table_file_finds_the_header(tmp_path, text, expected_columns):
    (tmp_path / "table.csv").write_text(text)
    frame = read_table(tmp_path / "table.csv")
    assert list(frame.columns) == expected_columns.split()
    assert len(frame) == 1


def test_read_table_file_reads_excel_below_a_title(tmp_path, caplog):
    openpyxl = pytest.importorskip("openpyxl")
    workbook = openpyxl.Workbook()
    for row in (["Survey"], [], ["fname", "labels", "fold", "ok"], ["007", "NA,owl", 1, True], [8, None, 2, False]):
        workbook.active.append(row)
    workbook.create_sheet("Notes", index=0).append(["none"])
    workbook.save(tmp_path / "labels.xlsx")
    data = kk.read_dataset(tmp_path / "labels.xlsx")
    assert (data.ids, data.classes, data.folds.tolist()) == (["007", "8"], ["NA", "owl"], [1, 2])
    assert data.targets.tolist() == [[1, 1], [0, 0]]
    assert data[data.table.ok].ids == ["007"]
    assert "has 2 sheets, and only 'Sheet' is read" in caplog.text


def test_read_table_file_reads_parquet_with_lists_and_an_index(tmp_path):
    pytest.importorskip("pyarrow")
    table = pd.DataFrame({"fname": ["a.wav", "b.wav"], "labels": [["dog", "owl"], []]})
    table.set_index("fname").to_parquet(tmp_path / "labels.parquet")
    data = kk.read_dataset(tmp_path / "labels.parquet")
    assert (data.ids, data.classes, data.targets.tolist()) == (["a.wav", "b.wav"], ["dog", "owl"], [[1, 1], [0, 0]])


@pytest.mark.parametrize(("suffix", "library"), [(".xlsx", "openpyxl"), (".parquet", "pyarrow")])
def test_read_table_file_names_a_damaged_file(tmp_path, suffix, library):
    pytest.importorskip(library)
    (tmp_path / f"labels{suffix}").write_text("fname,labels\n")
    with pytest.raises(ValueError, match=f"labels{suffix} is not a readable"):
        read_table(tmp_path / f"labels{suffix}")
