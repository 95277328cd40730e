import os
import resource
import stat

import pytest
import safetensors.torch
import torch

from iofm_ext.training import storage

TENSORS = {"weight": torch.arange(6.0).view(2, 3).T, "count": torch.tensor(7)}
DOCUMENT = {"name": "Zoë\n", "sizes": [1, 2]}


@pytest.fixture
def path(tmp_path):
    storage.save(tmp_path / "m", "model", 1, TENSORS, DOCUMENT)
    return tmp_path / "m"


def test_round_trip_through_plain_safetensors(path):
    tensors, document = storage.load(path, "model", 1)
    torch.testing.assert_close(tensors, TENSORS)
    assert document == DOCUMENT
    assert torch.equal(safetensors.torch.load_file(path)["weight"], TENSORS["weight"])


def test_every_flipped_byte_and_every_cut_is_refused(path):
    whole = path.read_bytes()
    flips = (whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole)))
    for damaged in (*flips, *(whole[:i] for i in range(len(whole))), whole + b" "):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"\A.*damaged.*\Z"):
            storage.load(path, "model", 1)


def test_newer_format_and_other_kind_are_refused(path):
    with pytest.raises(ValueError, match="newer format"):
        storage.load(path, "model", 0)
    with pytest.raises(ValueError, match="a model file, not a checkpoint"):
        storage.load(path, "checkpoint", 1)


def test_a_full_disk_leaves_the_earlier_file(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="cannot write"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
            storage.save(path, "model", 1, {"big": torch.zeros(10_000)}, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["m"]


def test_ctrl_c_leaves_the_earlier_file(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), storage.atomic_path(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == ["m"]


def test_permissions_and_links_survive(path):
    plain, link = path.with_name("plain"), path.with_name("link")
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    storage.save(link, "model", 1, {}, "new")
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert storage.load(path, "model", 1) == ({}, "new")


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with storage.atomic_path(tmp_path / "pipe") as scratch:
        scratch.write_text("whole")
    assert (tmp_path / "pipe").is_fifo() and os.read(reader, 99) == b"whole"
    os.close(reader)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere/m'"):
        storage.save(tmp_path / "nowhere" / "m", "model", 1, {}, {})
