import numpy as np

from kagglekit.train_provenance import NO_GROUP, Provenance, compute_group_ids, unite_provenances


def test_compute_group_ids_depends_only_on_each_key():
    first = compute_group_ids(np.array(["a", "", "b", "a"], dtype=object)).tolist()
    second = compute_group_ids(np.array(["b", "a"], dtype=object)).tolist()
    assert first == [second[1], NO_GROUP, second[0], second[1]]
    assert len(set(first)) == 3


def test_unite_provenances_returns_sets_unless_one_is_unknown():
    def create_provenance(*values):
        return Provenance(np.array(values), np.array(values, "uint8")[:, None].repeat(64, axis=1), np.array(values))

    union = unite_provenances([create_provenance(2, NO_GROUP), create_provenance(1, 2)])
    assert union.file_ids.tolist() == [0, 1, 2]
    assert union.fingerprints.tolist() == [[0] * 64, [1] * 64, [2] * 64]
    assert union.group_ids.tolist() == [1, 2]
    assert unite_provenances([create_provenance(1), None]) is None
