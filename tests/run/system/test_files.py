import errno
import os

import pytest

from outlast.run.system.files import is_file, is_folder, is_there

LOOKUPS = (is_there, is_file, is_folder)


def test_lookups_tell_files_from_folders_and_from_nothing(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    assert [look(tmp_path / "file") for look in LOOKUPS] == [True, True, False]
    assert [look(tmp_path) for look in LOOKUPS] == [True, False, True]
    for name in ("missing", "file/below", "loop", "zero\0"):
        assert not any(look(tmp_path / name) for look in LOOKUPS)


@pytest.mark.parametrize("look", LOOKUPS)
def test_a_storage_error_is_not_taken_for_a_missing_file(tmp_path, monkeypatch, look):
    def stale(*arguments, **options):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    with monkeypatch.context() as patch, pytest.raises(OSError) as raised:
        patch.setattr(os, "stat", stale)
        look(tmp_path)
    assert raised.value.errno == errno.ESTALE
