import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import TINY_RECIPE, SmallNetwork

import kagglekit as kk
from kagglekit.train_callables import compute_signature, is_same_callable

RECIPE = TINY_RECIPE.replace(batch_size=32, lr=0.01)


def sign(keyword, function):
    return json.loads(json.dumps(compute_signature(keyword, function, RECIPE, class_count=6), allow_nan=False))


def define_loss(docstring, log_path):
    namespace = {"kk": kk, "LOG_PATH": log_path}
    exec(
        f"def loss(a, b, c):\n    {docstring!r}\n    if a is None: open(LOG_PATH)\n    return kk.losses.bce(a, b, c)",
        namespace,
    )
    return namespace["loss"]


def test_compute_signature_ignores_edits_that_keep_behaviour():
    original = sign("loss", define_loss("BCE", "/first/log"))
    assert is_same_callable(original, sign("loss", define_loss("Binary cross-entropy.", "/second/log")))
    assert is_same_callable(original, sign("loss", kk.losses.bce))
    assert not is_same_callable(original, sign("loss", kk.losses.focal))


def test_compute_signature_sees_a_constant_in_another_object():
    settings = SimpleNamespace(scale=1.0)

    def loss(logits, targets, mask):
        return settings.scale * kk.losses.bce(logits, targets, mask)

    original = sign("loss", loss)
    settings.scale = 1.01
    assert not is_same_callable(original, sign("loss", loss))


def zero_first_rows(count, features, targets, mask):
    features[:count] = 0
    return features, targets, mask


def smooth_targets(amount, features, targets, mask):
    return features, targets * (1 - amount), mask


def flip_sometimes(probability, features, targets, mask):
    return features.flip(-1) if np.random.random() < probability else features, targets, mask


@pytest.mark.parametrize(
    ("augment", "first", "second"),
    [(zero_first_rows, 10, 20), (smooth_targets, 0.01, 0.02), (flip_sometimes, 0.2, 0.5)],
)
def test_compute_signature_sees_an_augmentation_parameter(augment, first, second):
    original = sign("augment", partial(augment, first))
    assert is_same_callable(original, sign("augment", partial(augment, first)))
    assert not is_same_callable(original, sign("augment", partial(augment, second)))


def test_compute_signature_sees_a_waveform_gain():
    def create_transform(gain):
        return lambda samples, sample_rate: samples * gain

    signatures = [sign("waveform_augment", create_transform(gain)) for gain in (2, 2, 3)]
    assert [is_same_callable(signatures[0], other) for other in signatures[1:]] == [True, False]


def test_compute_signature_sees_a_networks_forward_dropout_and_frozen_layers():
    class Renamed(SmallNetwork):
        pass

    class Rescaled(SmallNetwork):
        def forward(self, features):
            return super().forward(features * 3)

    def create_with_more_dropout(class_count):
        network = SmallNetwork(class_count)
        network[5].p = 0.5
        return network

    def create_frozen(class_count):
        network = SmallNetwork(class_count)
        network[0].requires_grad_(False)
        return network

    original = sign("network", SmallNetwork)
    factories = [Renamed, Rescaled, create_with_more_dropout, create_frozen]
    assert [is_same_callable(original, sign("network", factory)) for factory in factories] == [
        True,
        False,
        False,
        False,
    ]


def test_compute_signature_identifies_a_private_generator_by_source_and_settings():
    class AddNoise:
        def __init__(self, scale):
            self.scale = scale
            self.rng = np.random.default_rng()

        def __call__(self, features, targets, mask):
            return features + self.scale * self.rng.standard_normal(), targets, mask

    original = sign("augment", AddNoise(0.1))
    assert not original["repeatable"]
    assert is_same_callable(original, sign("augment", AddNoise(0.1)))
    assert not is_same_callable(original, sign("augment", AddNoise(0.2)))


def test_compute_signature_advances_no_counter_or_generator():
    calls = []

    def loss(logits, targets, mask):
        calls.append(1)
        return kk.losses.bce(logits, targets, mask)

    state = torch.get_rng_state()
    assert sign("loss", loss)["repeatable"]
    assert calls == []
    assert torch.equal(torch.get_rng_state(), state)


def test_compute_signature_sees_the_constants_of_a_callable_with_state():
    settings = SimpleNamespace(scale=1)
    rng = np.random.default_rng()
    step = 0

    def add_noise(features, targets, mask):
        nonlocal step
        step += 1
        return features + settings.scale * rng.standard_normal(), targets, mask

    original = sign("augment", add_noise)
    step = 500
    assert is_same_callable(original, sign("augment", add_noise))
    settings.scale = 50
    assert not is_same_callable(original, sign("augment", add_noise))
