from stored_predictions import store_predictions

from kagglekit.audio_files import AudioFile, Clip
from kagglekit.clip_locations import attach_clip_locations, read_clip_locations
from kagglekit.ensemble import copy_for_scoring, open_model


def test_read_clip_locations_returns_what_was_attached(model, data, tmp_path):
    clips = {
        'a,"b"\nc': Clip(AudioFile("/audio/caf\udce9", "café.wav", stored_name="caf\udce9.wav")),
        "NA": Clip(AudioFile("/audio.zip", "x/1.ogg", is_zipped=True), 0.1 + 0.2, 5.0),
    }
    attach_clip_locations(store_predictions(model, tmp_path, data, data.targets), clips)
    assert read_clip_locations(open_model(tmp_path)) == clips


def test_train_records_the_held_out_clips(model, data):
    assert read_clip_locations(model) == dict(zip(data.ids, data.clips, strict=True))


def test_attach_clip_locations_stores_no_absolute_path(model, data):
    assert data.clips[0].file.name.encode() in model.read_attachment("clips.csv")
    root = data.clips[0].file.root.encode()
    assert [path.name for path in model.path.iterdir() if root in path.read_bytes()] == []


def test_copy_for_scoring_omits_the_clip_locations(model, tmp_path):
    copy_for_scoring(model, tmp_path, max_file_count=50)
    assert read_clip_locations(open_model(tmp_path)) == {}
    assert list(tmp_path.glob("clips*")) == []
