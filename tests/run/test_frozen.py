from outlast.run.directory import RunDirectory
from outlast.run.frozen import FrozenRun, Origin, remove_repeated_code
from outlast.run.settings import load_settings


def test_local_starts_keep_one_copy_of_each_version_of_the_code(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}"])
    run = RunDirectory.of(settings)
    same, other, submitted, newest = folders = [FrozenRun.numbered(run, n) for n in (1, 2, 3, 4)]
    for frozen in folders:
        origin = Origin.here([])
        if frozen is other:
            origin.software = {"code": "another version"}
        frozen.freeze(settings, [], origin)
    (submitted.folder / "train.sbatch").touch()
    remove_repeated_code(run, newest)
    assert [each for each in folders if not each.code.exists()] == [same]
    assert same.read_settings() == settings
