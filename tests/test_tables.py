import numpy as np
import pandas as pd
import pytest

from kagglekit import tables


def write_table(directory, text):
    (directory / "table.csv").write_text(text, encoding="utf-8")
    return directory / "table.csv"


def test_read_table_removes_titles_blanks_and_repeated_headers(tmp_path):
    frame = tables.read_table(write_table(tmp_path, "Title;;\n\n;id;x\n;007;NA\n;;\n;id;x\n;b; 1 \n"))
    assert frame.to_dict("list") == {"id": ["007", "b"], "x": ["NA", "1"]}


def test_read_table_turns_an_index_of_ids_into_a_column():
    assert tables.read_table(pd.DataFrame({" x ": [1]}, index=["a"])).to_dict("list") == {"id": ["a"], "x": [1]}
    assert tables.read_table(pd.DataFrame({"x": [1]}, index=[7])).to_dict("list") == {"x": [1]}


def test_read_table_reports_the_line_number_in_the_file(tmp_path):
    with pytest.raises(ValueError, match="in line 5, saw 3"):
        tables.read_table(write_table(tmp_path, "Title\n\nid,x\na,1\nb,1,2\n"))


def test_require_column_ignores_case_and_suggests_a_name():
    frame = pd.DataFrame(columns=["File Name", "author"])
    assert tables.require_column(frame, "file_name", "The table") == "File Name"
    with pytest.raises(ValueError, match=r"no column 'autor'.*Did you mean 'author'"):
        tables.require_column(frame, "autor", "The table")


def test_parse_text_column_handles_missing_values_and_floats():
    column = pd.Series([" a ", None, np.nan, pd.NA, 7.0, 7.5], dtype=object)
    assert tables.parse_text_column(column) == ["a", "", "", "", "7", "7.5"]


def test_parse_numeric_columns_accepts_spreadsheet_formats():
    frame = pd.DataFrame({"x": ["0,5", "TRUE", ""], "y": ["1e-1", "false", "NaN"]})
    values = tables.parse_numeric_columns(frame, ["x", "y"], ["a", "b", "c"], "The table")
    np.testing.assert_array_equal(values, [[0.5, 0.1], [1, 0], [np.nan, np.nan]])


def test_find_first_rows_treats_nan_as_equal_only_to_nan():
    ids = ["b", "a", "b"]
    assert tables.find_first_rows(ids, [np.array([np.nan, 1, np.nan])], "The table").tolist() == [0, 1]
    with pytest.raises(ValueError, match="lists b more than once"):
        tables.find_first_rows(ids, [np.array([np.nan, 1, 0])], "The table")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,x\na,1,1\n", "several columns named 'x'"),
        ("id\na\n", "one named column per class"),
        ("id,x,y\na,1,1\nb,high,1\n", "'high' in column 'x', row b, is not a number"),
        ("id,x,y\na,1,inf\n", "infinite score in column 'y', row a"),
        ("id,x\na,1\n,1\n", "row 2 below the header has no id"),
    ],
)
def test_read_scores_rejects_invalid_tables(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        tables.read_scores(write_table(tmp_path, text))


def test_match_names_accepts_only_unambiguous_variants():
    known_names = ["dog", "1139490", "Owl", "OWL", "cat"]
    names = ["Dog", "1.13949E+06", "owl", "cat", "Cat", "fox"]
    assert tables.match_names(names, known_names) == {"Dog": 0, "1.13949E+06": 1, "cat": 4}


def test_format_csv_places_and_quotes_the_id_column():
    table = pd.DataFrame([[1 / 3, 1.0]], index=["a,b"], columns=["x", "y"])
    assert tables.format_csv(table, digits=3, id_position=1) == b'x,id,y\n0.333,"a,b",1\n'
    assert tables.format_csv(table, digits=2, header=False) == b'"a,b",0.33,1\n'


@pytest.mark.parametrize("seed", range(20))
def test_format_csv_round_trips_through_read_scores(tmp_path, seed):
    generator = np.random.default_rng(seed)
    names = ["NA", "007", "a,b", 'say "hi"', "é", "1e5", "x;y", "=1+1", "None", "a b"]
    ids = generator.choice(names, generator.integers(1, 10), replace=False).tolist()
    classes = generator.choice(names, generator.integers(1, 10), replace=False).tolist()
    table = pd.DataFrame(generator.random((len(ids), len(classes))) ** 20, pd.Index(ids, name="id"), classes)
    (tmp_path / "scores.csv").write_bytes(tables.format_csv(table))
    pd.testing.assert_frame_equal(tables.read_scores(tmp_path / "scores.csv"), table, rtol=1e-8, atol=0)


def test_match_names_treats_underscores_and_spaces_alike():
    assert tables.match_names(["Bass_drum", "Hi\u00a0hat"], ["Hi hat", "Bass drum"]) == {
        "Bass_drum": 1,
        "Hi\u00a0hat": 0,
    }


def test_read_table_turns_each_index_level_into_a_column():
    table = pd.DataFrame({"file": ["a"], "start": [0], "end": [2], "x": [1]})
    pd.testing.assert_frame_equal(tables.read_table(table.set_index(["file", "start", "end"])), table)


def test_find_id_column_skips_a_class_with_the_name_of_an_id():
    assert tables.find_id_column(pd.DataFrame({"clip": ["a", "b"], "file": [1, 0], "saw": [0, 1]})) == "clip"
    assert tables.find_id_column(pd.DataFrame({"saw": [0, 1], "file": ["a", "b"]})) == "file"


@pytest.mark.parametrize(
    "text",
    [
        "fname,dog,owl\n007,0.1,1e-3\n 8 ,1,0\n\n",
        "Scores\n\n# fname;dog;owl\na.wav;0.5;0.25\n",
        "fname,1,2\na.wav,0.5,0.25\nfname,1,2\nb.wav,0,1\n",
        "dog,fname,owl\n0.5,007,0.25\n",
        ",fname,dog\n0,007,0.5\n",
        'fname,dog\n"a",0.5\n',
        "fname\tdog\towl\na\t0,5\tTRUE\n",
        "fname,dog,\na,0.5,\n,,\n",
    ],
)
def test_read_scores_equals_the_scores_of_text_cells(tmp_path, text):
    path = tmp_path / "scores.csv"
    path.write_text(text)
    pd.testing.assert_frame_equal(tables.read_scores(path), tables.read_scores(tables.read_table(path)))


def test_read_scores_rounds_every_number_correctly(tmp_path):
    expected = pd.DataFrame(np.random.default_rng(0).random((50, 4)) ** 9).add_prefix("c").add_prefix("r", axis=0)
    expected.rename_axis("fname").to_csv(tmp_path / "scores.csv")
    np.testing.assert_array_equal(tables.read_scores(tmp_path / "scores.csv"), expected)


@pytest.mark.parametrize(("last_line", "message"), [("b,0.5,0.5", "not valid CSV"), ("Total,0.5", "a row of totals")])
def test_read_scores_refuses_an_invalid_row_of_numbers(tmp_path, last_line, message):
    (tmp_path / "scores.csv").write_text(f"fname,dog\na,0.5\nc,0.5\n{last_line}\n")
    with pytest.raises(ValueError, match=message):
        tables.read_scores(tmp_path / "scores.csv")
