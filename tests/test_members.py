import copy
import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import CLASSES, TINY_RECIPE, SmallNetwork, write_audio
from torch import nn

import kagglekit as kk
from kagglekit import members, models
from kagglekit.devices import CPU
from kagglekit.features import compute_mel_bank
from kagglekit.inference_engines import EngineFactory, EngineKind, EngineSpec
from kagglekit.serializers import compute_digest
from kagglekit.windows import normalize


def create_recipe_network(class_count):
    return models.create(TINY_RECIPE, class_count)


class PoolingNetwork(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3)
        self.classifier = nn.Linear(8, n_classes)

    def forward(self, features):
        return self.classifier(self.conv(features).relu().mean(dim=(2, 3)))


FORWARD_EDITS = {
    "pooling": lambda self, features: self.classifier(self.conv(features).relu().amax(dim=(2, 3))),
    "activation": lambda self, features: self.classifier(nn.functional.gelu(self.conv(features)).mean(dim=(2, 3))),
    "gain": lambda self, features: self.classifier(self.conv(1.05 * features).relu().mean(dim=(2, 3))),
    "bands": lambda self, features: self.classifier(self.conv(features[:, :, 2:]).relu().mean(dim=(2, 3))),
}


@pytest.fixture(scope="module")
def custom_model(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom_model")
    return kk.train(data, TINY_RECIPE, out=directory, network=PoolingNetwork, keep_best=2, only_folds=0)


def get_random_states():
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()


@pytest.mark.parametrize(("factory", "expected_name"), [(SmallNetwork, "SmallNetwork"), (create_recipe_network, None)])
def test_adopt_predicts_the_same_as_the_module(tmp_path, factory, expected_name):
    network = factory(6).eval()
    path = write_audio(tmp_path / "a.wav")
    model = kk.adopt([network], TINY_RECIPE, CLASSES, out=tmp_path / "model")
    db = torch.tensor(kk.extract(path, TINY_RECIPE)["a.wav"][None])
    with torch.no_grad():
        expected = network(normalize(db, TINY_RECIPE)).sigmoid()
    np.testing.assert_allclose(kk.predict(model, path), expected, atol=1e-3)
    assert model.members[0].network == expected_name


@pytest.mark.parametrize("has_factory", [False, True])
def test_adopt_leaves_the_random_generators_unchanged(tmp_path, has_factory):
    def create_network(class_count):
        random.random()
        np.random.random()
        return SmallNetwork(class_count)

    module = SmallNetwork(6)
    expected = get_random_states()
    kk.adopt(module, TINY_RECIPE, CLASSES, out=tmp_path, network=create_network if has_factory else None)
    assert get_random_states() == expected


def test_adopt_leaves_the_modules_unchanged_even_if_the_factory_returns_one(tmp_path):
    modules = nn.ModuleList([SmallNetwork(6), SmallNetwork(6)]).double()
    expected = copy.deepcopy(modules.state_dict())
    kk.adopt(modules, TINY_RECIPE, CLASSES, out=tmp_path, network=lambda class_count: modules[0])
    torch.testing.assert_close(modules.state_dict(), expected, rtol=0, atol=0)
    assert all(layer.training for layer in modules.modules())


def test_adopt_rejects_a_module_with_equal_tensors_but_another_activation(tmp_path):
    module = SmallNetwork(6)
    module[2] = nn.Tanh()
    with pytest.raises(ValueError, match=r"modules\[0\] is not the network that SmallNetwork builds"):
        kk.adopt(module, TINY_RECIPE, CLASSES, out=tmp_path / "model", network=SmallNetwork)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [("modules", None), ("modules", []), ("modules", [{}]), ("classes", "owl"), ("out", 3), ("network", "Net")],
)
def test_adopt_names_the_parameter_of_the_wrong_type(tmp_path, name, value):
    arguments = {"modules": SmallNetwork(6), "recipe": TINY_RECIPE, "classes": CLASSES, "out": tmp_path}
    with pytest.raises(TypeError, match=rf"^{name}(\[0\])? must be"):
        kk.adopt(**arguments | {name: value})


def test_load_network_restores_the_weights_and_draws_no_random_numbers(tmp_path):
    network = create_recipe_network(6)
    model = kk.adopt(network, TINY_RECIPE, CLASSES, out=tmp_path)
    expected_states = get_random_states()
    loaded = members.load_network(model, model.members[0])
    assert get_random_states() == expected_states
    assert not loaded.training
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("backbone", "head"),
    [("test_resnet", "dense"), ("test_convnext", "attention"), ("test_vit", "linear"), ("freesound-crnn", "meanmax")],
)
def test_load_network_skips_random_initialization_and_computes_the_same_logits(tmp_path, monkeypatch, backbone, head):
    recipe = TINY_RECIPE.replace(backbone=backbone, head=head, drop_stages=0)
    network = kk.models.create(recipe, len(CLASSES)).eval()
    model = kk.adopt(network, recipe, CLASSES, out=tmp_path)
    monkeypatch.setattr(members, "preserve_random_state", nullcontext)
    random_state = torch.get_rng_state()
    loaded = members.load_network(model, model.members[0])
    assert torch.equal(torch.get_rng_state(), random_state)
    windows = torch.randn(2, *recipe.input_shape)
    assert torch.equal(loaded(windows), network(windows))


def test_load_network_restores_the_generators_that_a_factory_draws_from(tmp_path):
    def create_network(class_count):
        random.random()
        np.random.random()
        return SmallNetwork(class_count)

    model = kk.adopt(SmallNetwork(6), TINY_RECIPE, CLASSES, out=tmp_path, network=create_network)
    expected = get_random_states()
    members.load_network(model, model.members[0])
    assert get_random_states() == expected


@pytest.mark.parametrize("edit", FORWARD_EDITS)
def test_load_network_rejects_an_edited_forward(custom_model, tmp_path, monkeypatch, edit):
    monkeypatch.setattr(PoolingNetwork, "forward", FORWARD_EDITS[edit])
    with pytest.raises(ValueError, match="computes other logits"):
        kk.load(custom_model.path, networks=PoolingNetwork)
    with pytest.raises(ValueError, match="computes other logits"):
        kk.predict(custom_model, write_audio(tmp_path / "a.wav"))


def test_load_network_accepts_equivalent_code_with_other_rounding(custom_model, monkeypatch):
    def forward(self, features):
        feature_map = self.conv(features).clamp(min=0).double()
        return self.classifier(feature_map.mean(dim=3).mean(dim=2).float()) * (1 + 1e-4)

    monkeypatch.setattr(PoolingNetwork, "forward", forward)
    for member in custom_model.members:
        with torch.autocast("cpu", torch.bfloat16):
            assert type(members.load_network(custom_model, member)) is PoolingNetwork


def test_write_member_stores_no_reference_for_a_network_that_is_random_in_eval_mode(tmp_path):
    class RandomNetwork(SmallNetwork):
        def forward(self, features):
            return super().forward(features) + torch.randn(6)

    network = RandomNetwork(6)
    members.write_member(tmp_path / "member", network.state_dict(), TINY_RECIPE, None, custom_network=network)
    assert members.select_prefix("reference", members.read_tensors(tmp_path / "member")) == {}


def test_load_network_accepts_a_member_without_reference_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "_create_reference", lambda *arguments: {})
    network = PoolingNetwork(6)
    model = kk.adopt(network, TINY_RECIPE, CLASSES, out=tmp_path, network=PoolingNetwork)
    monkeypatch.undo()
    loaded = members.load_network(model, model.members[0])
    torch.testing.assert_close(loaded.state_dict(), network.state_dict())


def test_create_reference_windows_never_changes():
    windows = members._create_reference_windows(TINY_RECIPE)
    np.testing.assert_allclose(windows[:, 0, -1, -1], [-0.161497, -3.429878, 0.210406], atol=1e-5)


def test_verify_custom_network_rejects_an_edited_forward_behind_an_export(tmp_path, monkeypatch):
    pytest.importorskip("openvino")
    paths = [write_audio(tmp_path / f"{seed}.wav", seed=seed) for seed in range(2)]
    model = kk.adopt(PoolingNetwork(6), TINY_RECIPE, CLASSES, out=tmp_path / "model", network=PoolingNetwork)
    optimized = kk.optimize(model, paths, out=tmp_path / "optimized")
    monkeypatch.setattr(PoolingNetwork, "forward", FORWARD_EDITS["pooling"])
    factory = EngineFactory(optimized, optimized.members[0], CPU)
    with pytest.raises(ValueError, match="computes other logits"):
        factory.create_engine(EngineSpec(EngineKind.OPENVINO, "fp32"))


def test_read_member_array_returns_the_mel_bank_and_none_for_unknown_training_files(tmp_path):
    model = kk.adopt(SmallNetwork(6), TINY_RECIPE, CLASSES, out=tmp_path)
    (member,) = model.members
    np.testing.assert_array_equal(members.read_member_array(model, member, "mel_bank"), compute_mel_bank(TINY_RECIPE))
    assert members.read_member_array(model, member, "seen") is None


def test_write_tensors_accepts_shared_and_strided_tensors(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    state = {"matrix": matrix, "transposed": matrix.T}
    members.write_tensors(tmp_path / "state", state)
    torch.testing.assert_close(members.read_tensors(tmp_path / "state"), state)


def test_read_tensors_rejects_a_corrupt_file(tmp_path):
    (tmp_path / "state").write_bytes(b"truncated")
    with pytest.raises(ValueError, match=r"is damaged .* Delete only that file"):
        members.read_tensors(tmp_path / "state")


def test_select_prefix_inverts_add_prefix():
    state = members.add_prefix("net", {"a.b": 1}) | members.add_prefix("network", {"a.b": 2})
    assert members.select_prefix("net", state) == {"a.b": 1}


def test_fingerprint_layers_uses_the_stored_name_of_a_head():
    network = nn.Sequential(models.MeanMaxHead(4, 2, dropout=0.5))
    expected_layers = [
        ("MeanMax", ""),
        ("Dropout", "p=0.5, inplace=False"),
        ("Linear", "in_features=4, out_features=2, bias=True"),
    ]
    assert members.fingerprint_layers(network) == compute_digest(expected_layers)


def test_create_network_rejects_a_factory_that_returns_no_module():
    with pytest.raises(TypeError, match=r"str\(3\) must return a torch module, not str"):
        members.create_network(TINY_RECIPE, 3, factory=str)


@pytest.mark.parametrize(
    ("network", "message"),
    [(SmallNetwork(5), r"shape \(2, 6\), not \(2, 5\)"), (nn.Linear(7, 6), r"input of shape \(2, 1, 24, 32\)")],
)
def test_check_network_reports_the_mismatched_shape(network, message):
    with pytest.raises(ValueError, match=message):
        members.check_network(network, TINY_RECIPE, 6)
