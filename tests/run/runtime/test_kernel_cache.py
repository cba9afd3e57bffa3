import json
import os
import tempfile
import zipfile
from pathlib import Path

import pytest

from outlast.run.runtime import kernel_cache
from outlast.run.settings import load_settings

TOY = load_settings("toy")


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def folder_of(settings=TOY):
    return Path(kernel_cache.variables(settings)[kernel_cache.FOLDER])


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_every_compiler_writes_into_one_folder_that_only_the_user_can_enter(tmp_path):
    variables, folder = kernel_cache.variables(TOY), folder_of()
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        assert Path(variables[name]).parent == folder
    assert folder_of(load_settings("toy", ["train.steps=5"])) == folder
    assert folder_of(load_settings("toy", ["model.hidden=128"])) != folder


def test_a_file_system_that_keeps_no_owners_gets_one_folder_and_not_endless_ones(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(kernel_cache, "_is_ours_alone", lambda _: False)
    assert [folder_of()] == list(tmp_path.iterdir())


@pytest.mark.parametrize("squatter", ["link", "file", "open folder", "another user's folder"])
def test_a_name_that_someone_else_may_hold_is_passed_over(squatter, tmp_path, monkeypatch):
    taken = folder_of()
    if squatter == "open folder":
        taken.chmod(0o777)
    elif squatter == "another user's folder":  # only root could make a real one
        mode, inode, device, links, user, *rest = taken.lstat()
        theirs, lstat = os.stat_result((mode, inode, device, links, user + 1, *rest)), Path.lstat
        monkeypatch.setattr(Path, "lstat", lambda path: theirs if path == taken else lstat(path))
    else:
        taken.rmdir()
        taken.symlink_to(tmp_path) if squatter == "link" else taken.touch()
    assert not kernel_cache.claim(taken)
    assert folder_of() != taken and folder_of() == folder_of()
    assert kernel_cache.claim(folder_of())


def test_an_archive_adds_finished_files_to_a_folder_with_another_name(tmp_path):
    old, new, archive = tmp_path / "old", tmp_path / "new", tmp_path / "cache/kernels.zip"
    group = json.dumps({"child_paths": {"a.cubin": f"{old}/triton/A/a.cubin"}})
    finished = {"triton/A/a.cubin": "a", "triton/A/__grp__a.json": group, "inductor/b.py": "theirs"}
    unfinished = {"triton/A/tmp.pid_1/a.cubin": "", "inductor/.1.tmp": "", "inductor/b.lock": ""}
    kernel_cache.pack(fill(old, finished | unfinished), archive)
    kernel_cache.unpack(archive, fill(new, {"inductor/b.py": "ours"}))
    found = {str(p.relative_to(new)): p.read_text() for p in new.rglob("*") if p.is_file()}
    moved = group.replace(str(old), str(new))
    assert found == finished | {"inductor/b.py": "ours", "triton/A/__grp__a.json": moved}


def test_an_archive_is_written_again_only_for_new_kernels_or_damage(tmp_path):
    folder, archive = fill(tmp_path / "node", {"a": "first kernel"}), tmp_path / "kernels.zip"

    def is_written():
        before = archive.stat().st_ino
        kernel_cache.pack(folder, archive)
        return archive.stat().st_ino != before

    kernel_cache.pack(folder, archive)
    assert not is_written()
    fill(folder, {"b": "second kernel"})
    assert is_written()
    archive.write_bytes(archive.read_bytes().replace(b"second", b"broken"))
    with pytest.raises(zipfile.BadZipFile):
        kernel_cache.unpack(archive, tmp_path / "spare")
    assert not (tmp_path / "spare").exists()
    assert is_written() and not is_written()


def test_an_archive_that_others_could_write_or_that_leaves_the_folder_is_refused(tmp_path):
    archive = tmp_path / "kernels.zip"
    kernel_cache.pack(fill(tmp_path / "node", {"a": "kernel"}), archive)
    with zipfile.ZipFile(archive, "a") as packed:
        packed.writestr("../outside", "")
    with pytest.raises(zipfile.BadZipFile, match="outside the cache"):
        kernel_cache.unpack(archive, tmp_path / "spare")
    archive.chmod(0o664)
    with pytest.raises(PermissionError, match="another user could have written"):
        kernel_cache.unpack(archive, tmp_path / "spare")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kernels.zip", "node"]
