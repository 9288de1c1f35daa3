import shutil

import numpy as np
import pytest
from support_encoders import FAMILIES, write_checkpoint

import kagglekit as kk
from kagglekit.encoder_finetuning import load_encoder_state
from kagglekit.encoder_runtimes import resolve_encoder
from kagglekit.members import load_network

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.mark.parametrize("family", FAMILIES)
def test_train_finetune_freezes_layers_and_lowers_the_encoder_rate(data, tmp_path, family):
    source = tmp_path / "encoder"
    write_checkpoint(source, family)
    initial_state = load_encoder_state(resolve_encoder(kk.Encoder(source)))
    keywords = {"folds": 2, "only_folds": 0, "epochs": 1, "frozen_layers": 1, "lr": 0.01, "weight_decay": 0}
    model = kk.train(data[:6], "finetune", encoder=source, out=tmp_path / "model", **keywords)
    shutil.rmtree(source)

    network = load_network(kk.load(model.path), model.members[0])
    changes = {
        name: (parameter - initial_state[name]).abs().max().item()
        for name, parameter in network.named_parameters()
        if name in initial_state
    }
    assert max(change for name, change in changes.items() if ".layers.0." in name or ".layer.0." in name) == 0
    # Adam's first step moves a weight by its learning rate.
    assert max(changes.values()) == pytest.approx(0.05 * model.history["lr"][0], rel=0.02)

    paths = [data.clips[data.ids.index(clip_id)].file.path for clip_id in model.oof.index]
    np.testing.assert_allclose(kk.predict(model.path, paths), model.oof, atol=1e-4)


def test_train_finetune_learns_and_submits(data, competition_directory, tmp_path):
    write_checkpoint(tmp_path / "encoder", "whisper")
    keywords = {"folds": 2, "only_folds": 0, "epochs": 15, "batch_size": 8, "lr": 0.02, "encoder_lr_share": 0.5}
    tuned = kk.train(data, "finetune", encoder=tmp_path / "encoder", out=tmp_path / "model", **keywords)
    assert tuned.score > 0.6
    blended = kk.blend([kk.optimize(tuned, data, out=tmp_path / "fast"), tuned], out=tmp_path / "blend")
    assert kk.submit(blended, competition_directory, out=tmp_path / "submission.csv").members_used == 2
