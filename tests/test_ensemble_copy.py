from stored_predictions import store_predictions

from kagglekit.audio_files import AudioFile, Clip
from kagglekit.clip_locations import read_clip_locations
from kagglekit.ensemble import attach_file, copy_member
from kagglekit.ensemble_copy import save_model_copy


def test_save_model_copy_rebases_the_clip_locations_and_keeps_other_attachments(model, data, tmp_path):
    source = attach_file(store_predictions(model, tmp_path / "source", data, data.targets), "notes.json", b"{}")
    output_directory = tmp_path / "nested" / "copy"
    members = [copy_member(source, member, output_directory, f"copy-{member.fold}") for member in source.members]
    new_clips = {"new": Clip(AudioFile(str(tmp_path), "new.wav"))}

    copied = save_model_copy(source, output_directory, members, new_clips)

    assert read_clip_locations(copied) == dict(zip(data.ids, data.clips, strict=True)) | new_clips
    assert len(list(output_directory.glob("clips*"))) == 1
    assert copied.read_attachment("notes.json") == b"{}"
    assert copied.score == source.score
    assert copied.oof.equals(source.oof)
