import pytest

import kagglekit as kk

RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"
RAVEN_TABLE = f"""{RAVEN_HEADER}\tCall
1\tWaveform 1\t1\t0.5\t1.5\t100\t900\towl
1\tSpectrogram 1\t1\t0.5\t1.5\t100\t900\towl
2\tSpectrogram 1\t1\t2\t2.9\t100\t900\tBee, wasp
"""
AUDACITY_LABELS = "0.500000\t1.500000\towl\n\\\t100.0\t900.0\n2.000000\t2.900000\tBee, wasp\n"
BIRDNET_TABLE = 'Start (s),End (s),Scientific name,Common name,Confidence\n0.5,1.5,S,owl,0.9\n2,2.9,A,"Bee, wasp",0.8\n'
EVENTS = [[0.5, 1.5, "owl"], [2, 2.9, "Bee, wasp"]]


def create_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dawn.Table.1.selections.txt", RAVEN_TABLE),
        ("dawn.txt", AUDACITY_LABELS),
        ("dawn.wav.txt", "\ufeff" + AUDACITY_LABELS.replace(".", ",").replace("\n", "\r\n")),
        ("dawn.BirdNET.results.csv", BIRDNET_TABLE),
    ],
)
def test_read_dataset_reads_the_event_file_of_one_recording(tmp_path, name, text):
    create_files(tmp_path, {name: text, "dawn.wav": "", "dusk.wav": ""})
    data = kk.read_dataset(tmp_path / name)
    assert [clip.file.path for clip in data.clips] == [tmp_path / "dawn.wav"]
    assert data.events.to_numpy().tolist() == [["dawn.wav", *event] for event in EVENTS]


@pytest.mark.parametrize("directory_name", ["audio", "labels"])
@pytest.mark.parametrize("is_list", [False, True])
def test_read_event_files_reads_one_file_per_recording(tmp_path, directory_name, is_list, caplog):
    raven_table = f"{RAVEN_HEADER}\tBegin File\tSpecies\n1\tSpectrogram 1\t1\t7\t8\t0\t900\ta.wav\tjay\n"
    files = {
        "x/a.txt": AUDACITY_LABELS,
        "y/a.Table.1.selections.txt": raven_table,
        "y/b.txt": "",
        "y/c.txt": RAVEN_HEADER,
    }
    directory = tmp_path / directory_name
    create_files(directory, files | {"README.txt": "Notes"})
    create_files(tmp_path / "audio", dict.fromkeys(["x/a.wav", "y/a.wav", "y/b.wav", "y/c.wav", "y/d.wav"], ""))
    data = kk.read_dataset([directory / name for name in files] if is_list else directory)
    assert data.ids == ["x/a.wav", "y/a.wav", "y/b.wav", "y/c.wav"]
    assert data.targets.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert data.events["id"].tolist() == ["x/a.wav", "x/a.wav", "y/a.wav"]
    assert "no event file for 1 recording: y/d.wav" in caplog.text


def test_normalize_event_table_uses_the_file_offsets_of_a_sequence(tmp_path):
    rows = ["1\tS\t1\t5\t6\t0\t9\tC:\\field\\a.wav\t5\towl", "2\tS\t1\t62\t63.5\t0\t9\tC:\\field\\b.wav\t2\towl"]
    text = "\n".join([f"{RAVEN_HEADER}\tBegin Path\tFile Offset (s)\tAnnotation", *rows])
    create_files(tmp_path, {"all.txt": text, "other.txt": text.replace("File Offset", "X"), "a.wav": "", "b.wav": ""})
    events = kk.read_dataset(tmp_path / "all.txt").events
    assert events.to_numpy().tolist() == [["a.wav", 5, 6, "owl"], ["b.wav", 2, 3.5, "owl"]]
    with pytest.raises(ValueError, match=r"covers several files.*'File Offset"):
        kk.read_dataset(tmp_path / "other.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AUDACITY_LABELS + "3.0 owl\n", "line 4: '3.0 owl' is not an Audacity label"),
        (f"{RAVEN_HEADER}\n1\tSpectrogram 1\t1\t1\t2\t0\t900\n", "Pass label_column="),
    ],
)
def test_read_dataset_rejects_invalid_event_files(tmp_path, text, message):
    create_files(tmp_path, {"a.txt": text})
    with pytest.raises(ValueError, match=message):
        kk.read_dataset(tmp_path / "a.txt")
