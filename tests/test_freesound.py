import shutil
from types import SimpleNamespace

import pytest
from support import FEATURE_SETTINGS, SmallNetwork

import kagglekit as kk
from kagglekit import freesound
from kagglekit._deadline import Deadline


@pytest.fixture
def freesound_directory(competition_directory, tmp_path):
    directory = shutil.copytree(competition_directory, tmp_path / "input")
    (directory / "train").rename(directory / "train_curated")
    (directory / "train.csv").rename(directory / "train_curated.csv")
    (directory / "solution.csv").rename(directory / "train_noisy.csv")
    shutil.copytree(directory / "test", directory / "train_noisy")
    return directory


def test_train_freesound_weights_27_members_by_equation_8_and_resumes(freesound_directory, tmp_path):
    settings = FEATURE_SETTINGS | {"out": tmp_path / "runs", "network": SmallNetwork, "channels": "mel", "epochs": 1}
    assert not kk.train_freesound(freesound_directory, time_limit=1e-3, **settings).finished

    model = kk.train_freesound(freesound_directory, **settings)
    assert model.path == tmp_path / "runs" / "blend"
    assert model.summary().weight.tolist() == pytest.approx([0.0375] * 25 + [0.025, 0.0375])

    resumed = kk.train_freesound(freesound_directory, **settings)
    assert resumed.files == model.files
    assert resumed.score == model.score
    assert kk.submit(resumed, freesound_directory, out=tmp_path / "submission.csv").members_used == 27


def test_train_freesound_shares_one_deadline_between_the_recipes(freesound_directory, tmp_path, monkeypatch):
    calls = {}

    def record_call(data, recipe, **keywords):
        calls[recipe.removeprefix("freesound-")] = keywords
        return SimpleNamespace(finished=recipe != "freesound-ict", members=[SimpleNamespace(fold=3)])

    def create_deadline(time_limit):
        return Deadline.after(time_limit, clock=lambda: 20.0 * len(calls))

    monkeypatch.setattr(freesound, "train", record_call)
    monkeypatch.setattr(Deadline, "from_time_limit", create_deadline)
    resume_directory = tmp_path / "previous"
    (resume_directory / "vgg").mkdir(parents=True)

    result = kk.train_freesound(freesound_directory, out=tmp_path, time_limit=110, resume_from=resume_directory)

    assert not result.finished
    assert [keywords["time_limit"] for keywords in calls.values()] == [110, 90, 70, 50, 30, 10, 1e-3]
    assert [keywords.get("only_folds") for keywords in calls.values()] == [None] * 5 + [3, 3]
    assert [keywords.get("resume_from") for keywords in calls.values()] == [resume_directory / "vgg"] + [None] * 6
    assert [name for name, keywords in calls.items() if "noisy" not in keywords] == ["ict"]
    assert len(calls["ict"]["unlabelled"]) == 24


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"competition": 1}, TypeError, "competition must be a path"),
        ({"out": None}, TypeError, "out must be a path"),
        ({"time_limit": 0}, ValueError, "time_limit=0"),
        ({"resume_from": "absent"}, FileNotFoundError, "resume_from='absent' is not a directory"),
    ],
)
def test_train_freesound_names_an_invalid_argument(tmp_path, keywords, error_type, message):
    with pytest.raises(error_type, match=message):
        kk.train_freesound(**{"competition": tmp_path, "out": tmp_path} | keywords)
