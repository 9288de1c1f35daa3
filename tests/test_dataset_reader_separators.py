import numpy as np
import pandas as pd
import pytest

import kagglekit as kk


def read_labels(cells, **keywords):
    data = kk.read_dataset(pd.DataFrame({"fname": [f"{row}.wav" for row in range(len(cells))], "x": cells}), **keywords)
    return [np.array(data.classes)[row == 1].tolist() for row in data.targets]


@pytest.mark.parametrize("separator", [" ", "|", " | ", "\u00a0"])
def test_read_dataset_splits_labels_whose_parts_stand_alone(separator):
    expected = [["owl"], ["wren"], ["owl", "wren"], ["Dog bark"]]
    assert read_labels([separator.join(labels) for labels in expected]) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["Dog bark", "Rain"],
        ["Dog", "Dog bark"],
        ["sea waves", "car horn", "dog"],
        ["Crow", "American Crow", "Blue Jay", "Song Sparrow"],
    ],
)
def test_read_dataset_keeps_names_with_spaces(cells):
    assert read_labels(cells) == [[cell] for cell in cells]


def test_read_dataset_keeps_spaces_in_a_table_that_uses_commas(caplog):
    assert read_labels(["car", "horn", "car horn,car"]) == [["car"], ["horn"], ["car", "car horn"]]
    assert "'car horn' is one class, although its words are classes too" in caplog.text


@pytest.mark.parametrize(("cells", "separator"), [(["owl", "owl wren"], " "), (["jay", "owl|wren"], "|")])
def test_read_dataset_names_label_separator_if_the_table_is_ambiguous(cells, separator):
    with pytest.raises(ValueError, match=r"could be one class or several. Pass label_separator="):
        read_labels(cells)
    assert read_labels(cells, label_separator=separator)[1] == ["owl", "wren"]
    assert read_labels(cells, label_separator=False)[1] == [cells[1]]
    assert read_labels(cells, classes=["jay", "owl", "wren"])[1] == ["owl", "wren"]
    assert read_labels(cells, classes=cells)[1] == [cells[1]]


def test_read_dataset_splits_only_at_an_explicit_separator():
    assert read_labels(["Bee, wasp/owl"], label_separator="/") == [["Bee, wasp", "owl"]]


@pytest.mark.parametrize("seed", range(10))
def test_read_dataset_recovers_space_separated_species_with_a_long_tail(seed):
    generator = np.random.default_rng(seed)
    species = [f"bird{index:02}" for index in range(48)]
    frequencies = 1 / np.arange(1, 49) ** 1.5
    counts = generator.choice(4, 600, p=[0.5, 0.35, 0.1, 0.05])
    probabilities = frequencies / frequencies.sum()
    expected = [sorted(generator.choice(species, count, replace=False, p=probabilities)) for count in counts]
    assert read_labels([" ".join(labels) or "nocall" for labels in expected]) == expected


@pytest.mark.parametrize(
    "classes",
    [
        ["car", "car horn", "dog", "dog bark"],
        ["Car", "Car Horn", "Rain"],
        ["engine", "small engine", "large engine"],
        ["Crow", "American Crow", "Wren", "House Wren", "nocall"],
    ],
)
def test_read_dataset_keeps_recurring_names_that_contain_another_class(classes):
    assert read_labels(classes * 3) == [[] if name == "nocall" else [name] for name in classes * 3]


def test_read_dataset_names_label_separator_if_recurring_cells_share_their_words():
    with pytest.raises(ValueError, match="could be one class or several"):
        read_labels(["owl", "owl wren", "wren jay"] * 3)
