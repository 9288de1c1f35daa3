import pytest

from kagglekit import mounts
from kagglekit.ensemble import MANIFEST_NAME


@pytest.fixture(autouse=True)
def use_temporary_input_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLEKIT_INPUT", str(tmp_path))


def create_input(directory, marker_name=mounts.SAMPLE_SUBMISSION_NAME):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / marker_name).touch()
    return directory


@pytest.mark.parametrize(
    "location",
    [".", "weights", "datasets/me/w", "notebooks/me/n", "models/me/m/pytorch/v/1", "nb/base", "nb/runs/base"],
)
def test_find_model_supports_every_mount_layout(tmp_path, location):
    expected = create_input(tmp_path / location, MANIFEST_NAME)
    assert mounts.find_model() == expected


def test_find_model_prefers_a_mount_point_to_a_subdirectory(tmp_path):
    expected = create_input(tmp_path / "weights", MANIFEST_NAME)
    create_input(tmp_path / "nb" / "runs" / "base", MANIFEST_NAME)
    assert mounts.find_model() == expected


def test_find_model_does_not_search_the_audio_directories_of_a_competition(tmp_path):
    create_input(tmp_path)
    create_input(tmp_path / "train_audio" / "owl", MANIFEST_NAME)
    with pytest.raises(FileNotFoundError, match=r"No model was found.*pass model="):
        mounts.find_model()


@pytest.mark.parametrize("location", [".", "tagging", "competitions/tagging"])
def test_find_competition_supports_every_mount_layout(tmp_path, location):
    expected = create_input(tmp_path / location)
    assert mounts.find_competition() == expected
    assert mounts.find_competition(prefer="absent") == expected


def test_find_competition_needs_prefer_if_there_are_several(tmp_path):
    create_input(tmp_path / "first")
    second = create_input(tmp_path / "second")
    assert mounts.find_competition(prefer="second") == second
    with pytest.raises(ValueError, match=r"several competitions.*first.*second.*competition="):
        mounts.find_competition()


def test_user_code_returns_only_the_requested_names(tmp_path):
    path = tmp_path / "code.py"
    path.write_text("extra = [1]\nother = 2\nif __name__ == '__main__':\n    networks = {}\n")
    assert mounts.user_code(path) == {"extra": [1]}
    assert mounts.user_code(str(path), names=["other", "absent"]) == {"other": 2}


def test_user_code_rejects_a_wrong_type():
    with pytest.raises(TypeError, match="path must be a path, not int"):
        mounts.user_code(3)


@pytest.mark.parametrize("source", ["import absent_package", "raise SystemExit", "postprocess = None"])
def test_user_code_returns_the_execution_if_it_yields_no_argument(tmp_path, source):
    (tmp_path / "code.py").write_text(source)
    assert list(mounts.user_code(tmp_path / "code.py")) == ["code"]


def test_user_code_raises_if_the_result_is_not_for_submit(tmp_path):
    (tmp_path / "code.py").write_text("import absent_package")
    with pytest.raises(ModuleNotFoundError):
        mounts.user_code(tmp_path / "code.py", names=["loss"])


def test_read_bundle_settings_ignores_a_damaged_file(tmp_path, caplog):
    (tmp_path / mounts.BUNDLE_SETTINGS_NAME).write_text("{")
    assert mounts.read_bundle_settings(tmp_path) == mounts.BundleSettings()
    assert "time_limit, hidden_size and layout of bundle do not apply" in caplog.text
