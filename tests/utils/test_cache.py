"""The size limit of the cache."""

import gc
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest
import trimesh

import synth
from synth.utils.cache import STALE_AGE_S, CachedFile, prune_cache

MESHES = "meshes-6-bpy-5.3.1"
HOLD_LEASE = (
    "import sys; from synth.utils.cache import CachedFile; "
    "print(CachedFile(sys.argv[1]).path, flush=True); input()"
)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNTH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SYNTH_CACHE_GB", "0")
    assert not CachedFile(format_name(999)).path.exists()  # as any conversion starts
    return tmp_path / "cache"


def format_name(index, directory=MESHES, suffix=".npz"):
    return f"{directory}/{index:064x}{suffix}"


def write_file(root, name, age_s=60, size_bytes=1000):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size_bytes))
    os.utime(path, (time.time() - age_s,) * 2)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_prune_cache_over_limit_keeps_most_recently_used(root, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    kinds = [(MESHES, suffix) for suffix in (".npz", ".whole.npz", ".500.npz", ".json")]
    kinds += [("backdrops-1", ".jpg"), ("backdrops-1", ".hdr")]
    names = [format_name(index, *kinds[index % 6]) for index in rng.permutation(24)]
    sizes = rng.integers(100, 2000, len(names))
    paths = [write_file(root, names[i], 60 * (i + 1), sizes[i]) for i in range(len(names))]
    assert CachedFile(names[-1]).path.exists()  # the oldest is used again
    monkeypatch.setenv("SYNTH_CACHE_GB", "1e-5")
    prune_cache()
    expected = np.cumsum(sizes[:-1]) + sizes[-1] <= 10_000
    assert [path.exists() for path in paths] == [*expected, True]


def test_prune_cache_foreign_files_are_neither_counted_nor_deleted(root, tmp_path, monkeypatch):
    names = [
        "thesis.pdf",
        format_name(1, "blender-env"),
        format_name(1, f"blender-env/{MESHES}"),
        format_name(1, "meshes-1"),
        format_name(1, "backdrops-1-mine", ".jpg"),
        format_name(1, f"{MESHES}/mine"),
        "meshes-5-bpy-5.3.1/notes.npz",
        "backdrops-1/holiday.jpg",
        "synth-leases/notes.names",
    ]
    paths = [write_file(root, name, 10 * STALE_AGE_S) for name in names]
    if os.name != "nt":
        paths.append(write_file(tmp_path, format_name(2, "elsewhere"), 10 * STALE_AGE_S))
        (root / "meshes-4-bpy-5.3.1").symlink_to(tmp_path / "elsewhere")
    entry = write_file(root, format_name(3))
    for limit_gb, is_kept in (("1.5e-6", True), ("0", False)):
        monkeypatch.setenv("SYNTH_CACHE_GB", limit_gb)
        prune_cache()
        assert entry.exists() == is_kept
        assert all(path.exists() for path in paths)


def test_prune_cache_under_limit_removes_stale_versions_and_temporary_files(root, monkeypatch):
    monkeypatch.delenv("SYNTH_CACHE_GB")
    old_s = 2 * STALE_AGE_S
    stale = [
        write_file(root, "meshes-4-bpy-4.5.0/box.whole.npz", old_s),
        write_file(root, format_name(1, "meshes-5-bpy-5.3.1"), old_s),
        write_file(root, f"{MESHES}/.{1:064x}.npz.0123abcd.partial", old_s),
    ]
    kept = [
        write_file(root, format_name(1), old_s),
        write_file(root, format_name(2, "meshes-5-bpy-5.3.1")),
        write_file(root, f"{MESHES}/.{2:064x}.npz.0123abcd.partial"),
    ]
    prune_cache()
    assert [path.exists() for path in stale + kept] == [False] * 3 + [True] * 3
    assert not stale[0].parent.exists()


def test_prune_cache_entry_leased_by_another_process_stays_until_it_is_killed(root):
    path = write_file(root, format_name(1))
    command = [sys.executable, "-c", HOLD_LEASE, format_name(1)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        prune_cache()
        assert path.exists()
        process.kill()
    prune_cache()
    assert not path.exists()
    assert len(list(root.glob("synth-leases/*.names"))) == 1


def test_prune_cache_worker_keeps_received_entry_while_a_job_names_it(root):
    path = write_file(root, format_name(1))
    assert CachedFile(format_name(1)).path.exists()
    prune_cache(grace_s=60)
    job_file = pickle.loads(pickle.dumps(CachedFile(format_name(1))))
    prune_cache()
    assert job_file.path.exists()
    del job_file
    prune_cache()
    assert not path.exists()


@pytest.mark.parametrize("limit_gb", ["lots", "-1", "nan"])
def test_prune_cache_invalid_limit_is_refused(root, monkeypatch, limit_gb):
    monkeypatch.setenv("SYNTH_CACHE_GB", limit_gb)
    with pytest.raises(synth.SynthError, match=f"SYNTH_CACHE_GB is '{limit_gb}'"):
        prune_cache()


def test_conversion_with_limit_of_zero_keeps_only_the_model_in_use(root, tmp_path):
    for length in (1, 2, 3):
        trimesh.creation.box([length, 1, 1]).export(tmp_path / "a.stl")
        assert synth.inspect(tmp_path / "a.stl", units="m").extents_m[0] == length
        gc.collect()
    assert len(list(root.glob("meshes-*/*.whole.npz"))) == 1
