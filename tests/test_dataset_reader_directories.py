import shutil

import pytest

import kagglekit as kk


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("text")


@pytest.mark.parametrize("path", ["input", "input/train", "input/train/audio", "train.zip"])
def test_create_directory_table_reads_speech_commands(tmp_path, path):
    names = ["_background_noise_/tap.wav", "no/ab_nohash_0.wav", "yes/ab_nohash_0.wav", "yes/cd_nohash_1.wav"]
    create_files(tmp_path / "input/train/audio", *names, "_background_noise_/README.md", ".cache/x.wav")
    create_files(tmp_path / "input", "train/testing_list.txt", "test/audio/clip.wav", "sample_submission.csv")
    shutil.make_archive(tmp_path / "train", "zip", tmp_path / "input", "train")
    data = kk.read_dataset(tmp_path / path, group_column="speaker")
    assert data.classes == ["no", "yes"]
    assert data.targets.tolist() == [[0, 0], [1, 0], [0, 1], [0, 1]]
    assert data.groups.tolist() == ["", "ab", "ab", "cd"]
    assert ["/".join(clip.file.path.parts[-2:]) for clip in data.clips] == names
    assert not any(clip.file.lookup_error for clip in data.clips)


def test_create_directory_table_keeps_each_directory_name_as_one_class(tmp_path):
    classes = ["Bee, wasp", "_silence_", "car", "car horn", "train"]
    create_files(tmp_path, *(f"{name}/site/a.wav" for name in classes))
    assert kk.read_dataset(tmp_path).classes == [name for name in classes if name != "_silence_"]
    data = kk.read_dataset(tmp_path, classes=classes)
    assert [f"{classes[index]}/site/a.wav" for index in data.targets.argmax(axis=1)] == data.ids


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.csv"], "contains no audio.*Its tables are: train.csv"),
        (["train/a.wav", "test/b.wav", "train.csv"], "are in none: train/a.wav.*Its tables are: train.csv"),
        (["owl/a.wav", "jay/b.wav", "c.wav"], "are in none: c.wav"),
        (["fold1/a.wav", "fold2/b.wav"], "splits and not classes: fold1, fold2"),
    ],
)
def test_create_directory_table_rejects_other_layouts(tmp_path, names, message):
    create_files(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        kk.read_dataset(tmp_path)


def test_create_directory_table_leaves_out_a_dev_split(tmp_path):
    create_files(tmp_path, "train/owl/a.wav", "train/jay/b.wav", "dev/owl/c.wav", "dev/jay/d.wav")
    assert kk.read_dataset(tmp_path).ids == ["train/jay/b.wav", "train/owl/a.wav"]


def test_create_directory_table_warns_if_the_classes_may_be_subdirectories(tmp_path, caplog):
    create_files(tmp_path, "east/owl/a.wav", "east/jay/b.wav", "west/owl/c.wav", "west/jay/d.wav")
    assert kk.read_dataset(tmp_path).classes == ["east", "west"]
    assert "not their subdirectories jay, owl" in caplog.text
