"""Replacing a file: whole or not at all, and with nothing else changed."""

import errno
import os
import stat
import subprocess
import sys

import pytest

from specops import _files
from specops._files import replacing


def write(path, data=b"new"):
    with replacing(path) as file:
        file.write(data)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_link_and_the_mode_stay_and_hold_while_it_is_written(tmp_path, mode):
    (tmp_path / "store").mkdir()
    (real := tmp_path / "store/real").write_text("old")
    real.chmod(mode)
    (link := tmp_path / "link").symlink_to("store/real")
    with replacing(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert link.is_symlink() and real.read_text() == "new" and stat.S_IMODE(real.stat().st_mode) == mode


def test_a_new_file_has_the_usual_mode(tmp_path):
    write(tmp_path / "a")
    (tmp_path / "b").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(ValueError, match="a is not a plain file"):
        write(tmp_path / "a")


KILLED = """
import os, pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["replacing"](pathlib.Path(sys.argv[2])):
    os.kill(os.getpid(), 9)
"""


def test_the_next_write_removes_what_a_kill_left_and_not_what_another_is_writing(tmp_path):
    with replacing(tmp_path / "busy") as busy:
        subprocess.run([sys.executable, "-c", KILLED, _files.__file__, tmp_path / "a"])
        assert len(os.listdir(tmp_path)) == 2
        write(tmp_path / "a")
        busy.write(b"done")
    assert sorted(os.listdir(tmp_path)) == ["a", "busy"] and (tmp_path / "busy").read_text() == "done"


def test_a_failed_write_names_the_file_and_keeps_the_earlier_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path / 'a'}'"):
        write(tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"
