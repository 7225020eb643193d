import errno
import os
import stat

import pytest
import torch
from safetensors.torch import save_file

from avalanche_isolation._files import atomic_path, user_path, write_text

posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX files")


def write_tensors(path, size=1):
    with atomic_path(path) as temporary:
        save_file({"a": torch.zeros(size)}, temporary)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_text("~/m", "é")
    assert user_path("~/m").read_bytes() == "é".encode()
    assert os.listdir(tmp_path) == ["home"]


@posix
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to("runs/7")
    for text in "first", "second":
        write_text(tmp_path / "latest", text)
        assert (tmp_path / "runs/7").read_text() == text
    assert (tmp_path / "latest").is_symlink()


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_an_existing_file_keeps_its_mode(tmp_path, mode):
    (tmp_path / "m").touch()
    (tmp_path / "m").chmod(mode)
    write_tensors(tmp_path / "m")
    assert stat.S_IMODE((tmp_path / "m").stat().st_mode) == mode


@pytest.mark.parametrize(
    "write", [lambda p: write_text(p, "x" * 2**24), lambda p: write_tensors(p, 2**22)]
)
def test_a_write_without_room_names_the_path_and_keeps_the_old_file(tmp_path, write):
    resource = pytest.importorskip("resource")
    path = tmp_path / "m"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(OSError) as error:
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, error.value.filename) == (errno.EFBIG, str(path))
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), atomic_path(tmp_path / "m"):
        (tmp_path / "absent").read_bytes()
