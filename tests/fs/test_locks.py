"""Locks on files and folders."""

import errno
import fcntl
import os
import threading

import pytest

from recpod.fs.locks import BusyError, locked_file, locked_folder, try_lock


def test_shared_locks_keep_out_only_an_exclusive_one(tmp_path):
    file = tmp_path / "lock"
    with file.open("wb") as first, file.open("wb") as second, file.open("wb") as third:
        assert try_lock(first.fileno(), shared=True)
        assert try_lock(second.fileno(), shared=True)
        assert not try_lock(third.fileno(), 0.01)
        first.close()
        second.close()
        assert try_lock(third.fileno())


@pytest.mark.parametrize(("locked", "name"), [(locked_folder, ""), (locked_file, "lock")])
def test_a_held_path_is_refused_with_the_callers_message(tmp_path, locked, name):
    path = tmp_path / name
    with locked(path):
        with pytest.raises(BusyError, match="In use"), locked(path, busy="In use."):
            pass
        with pytest.raises(BusyError, match=r"for 0\.01 seconds"), locked(path, 0.01):
            pass
    with locked(path):
        assert path.exists()


def test_a_waiter_locks_a_new_file_if_the_holder_deleted_the_old_one(tmp_path, monkeypatch):
    file = tmp_path / "lock"
    is_waiting, existed = threading.Event(), []

    def wait():
        with locked_file(file, 60):
            existed.append(file.exists())

    waiter = threading.Thread(target=wait)
    with locked_file(file):
        monkeypatch.setattr("time.sleep", lambda _: is_waiting.set())
        waiter.start()
        assert is_waiting.wait(60)
        file.unlink()
    waiter.join(60)
    assert existed == [True]


def test_a_file_system_without_locks_fails_only_a_required_lock(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(OSError, match="No locks"), locked_folder(tmp_path):
        pass
    with locked_folder(tmp_path, required=False):
        pass
