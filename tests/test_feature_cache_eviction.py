import subprocess

import pytest
from support import start_python

from kagglekit.feature_cache_eviction import evict_shards, get_size_limit_bytes


def test_evict_shards_keeps_a_shard_until_the_process_that_leases_it_dies(tmp_path):
    for name in ("features-0123456789ab.i16", "features-0123456789ab.jsonl", "recording.i16"):
        (tmp_path / name).write_bytes(b"content")
    code = """
import pathlib, sys
from kagglekit.feature_cache_eviction import ShardLease
lease = ShardLease(pathlib.Path(sys.argv[1]))
print("leased", flush=True)
input()
"""
    with start_python(code, tmp_path / "features-0123456789ab.i16", stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "leased\n"
        evict_shards(tmp_path, max_bytes=0)
        assert len(list(tmp_path.iterdir())) == 3
        process.kill()
    evict_shards(tmp_path, max_bytes=0)
    assert [path.name for path in tmp_path.iterdir()] == ["recording.i16"]


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_get_size_limit_bytes_rejects_an_invalid_limit(text, monkeypatch):
    monkeypatch.setenv("KAGGLEKIT_CACHE_GB", text)
    with pytest.raises(ValueError, match=f"KAGGLEKIT_CACHE_GB='{text}' must be"):
        get_size_limit_bytes()
