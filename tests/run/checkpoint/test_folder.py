import json
import random
import resource
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from outlast.run.checkpoint.folder import CheckpointFolder, list_checkpoints
from outlast.run.checkpoint.snapshot import Damaged, NewerFormat, checksum, seal
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.errors import UserError
from outlast.run.model.weights import Region
from outlast.run.settings.schema import Checkpoint
from support.snapshots import WHOLE, snapshot_bytes, values

RANKS = 4


@pytest.fixture
def checkpoints(tmp_path):
    return CheckpointFolder(tmp_path)


def save(checkpoints, step, ranks=range(RANKS)):
    for rank in ranks:
        checkpoints.write_shard(1, step, rank, snapshot_bytes(step, rank, RANKS))
    checkpoints.commit(1, step)


def test_a_shard_is_a_safetensors_file(checkpoints):
    save(checkpoints, 3)
    tensors = load_file(checkpoints.path(3) / "rank-00001.safetensors")
    assert tensors["counters"].tolist() == [1, 3, 24]
    assert tensors["exp_avg"].tolist() == values(3, "exp_avg").ravel()[15:30].tolist()


def test_any_region_can_be_cut_out(checkpoints):
    save(checkpoints, 3)
    reader, dice = (
        CheckpointReader(checkpoints.open(3), checkpoints.open(3).verify()),
        random.Random(0),
    )
    for _ in range(100):
        (row, end), (column, side) = (sorted(dice.sample(range(n + 1), 2)) for n in (6, 10))
        region = Region("weight", row, column, end - row, side - column)
        assert np.array_equal(
            reader.read(region, "exp_avg_sq"), values(3, "exp_avg_sq")[region.inside(WHOLE)]
        )
    with pytest.raises(UserError, match="another model"):
        reader.read(Region("weight", 0, 0, 7, 10))


def test_every_flipped_bit_is_caught(checkpoints):
    save(checkpoints, 3)
    dice = random.Random(0)
    for path in [
        checkpoints.path(3) / "rank-00002.safetensors",
        checkpoints.path(3) / "manifest.json",
    ]:
        sound = path.read_bytes()
        for position in [0, len(sound) - 1, *dice.sample(range(len(sound)), 100)]:
            path.write_bytes(
                sound[:position] + bytes([sound[position] ^ 4]) + sound[position + 1 :]
            )
            is_version = sound[:position] == b'{"version":'  # the flip turns its 2 into a 6
            with pytest.raises(NewerFormat if is_version else Damaged):
                checkpoints.open(3).verify()
        path.write_bytes(sound)
    assert [each.valid for each in list_checkpoints(checkpoints)] == [True]


def test_a_shard_from_another_step_is_caught(checkpoints):
    save(checkpoints, 3)
    save(checkpoints, 4)
    shutil.copy(checkpoints.path(3) / "rank-00001.safetensors", checkpoints.path(4))
    assert [each.valid for each in list_checkpoints(checkpoints)] == [True, False]


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_bit_in_the_manifests_version_is_never_loaded(checkpoints, bit):
    """A digit that has become a higher one cannot be told from a newer release's."""
    save(checkpoints, 3)
    manifest = checkpoints.path(3) / "manifest.json"
    content = bytearray(manifest.read_bytes())
    content[place := content.index(b'"version":2') + len('"version":')] ^= 1 << bit
    manifest.write_bytes(content)
    with pytest.raises(NewerFormat if content[place] in b"36" else Damaged, match="manifest"):
        checkpoints.open(3)


def newer(content, version):
    content = content.replace(b'version\\":2', b'version\\":%d' % version)
    seal(content)
    return content


@pytest.mark.parametrize(
    ("version", "first_shard"),
    [
        pytest.param(3, lambda content: content, id="only its manifest is newer"),
        pytest.param(3, lambda content: newer(content, 3), id="its shards agree"),
        pytest.param(3, lambda content: b"laid out otherwise", id="its shards are unreadable"),
        pytest.param(3, lambda content: content[:-16] + bytes(16), id="another kind of checksum"),
    ],
)
def test_a_newer_format_is_not_taken_for_damage(checkpoints, version, first_shard):
    save(checkpoints, 3)
    manifest, shard = (
        checkpoints.path(3) / name for name in ("manifest.json", "rank-00000.safetensors")
    )
    shard.write_bytes(content := first_shard(bytearray(shard.read_bytes())))
    fields = json.loads(manifest.read_text()) | {"version": version}
    fields["shards"][0]["checksum"] = checksum(content)
    manifest.write_text(json.dumps(fields))
    with pytest.raises(UserError, match=f"format {version}: upgrade"):
        checkpoints.open(3)


def test_an_incomplete_save_is_never_committed(checkpoints):
    with pytest.raises(Damaged, match="missing"):
        save(checkpoints, 3, ranks=[0, 1, 3])
    assert (checkpoints.steps(), checkpoints.pending()) == ([], [(1, 3)])


def test_a_snapshot_damaged_in_memory_is_not_written(checkpoints):
    content = snapshot_bytes(3)
    content[-100] ^= 1
    with pytest.raises(Damaged):
        checkpoints.write_shard(1, 3, 0, content)


def test_a_write_that_runs_out_of_room_leaves_nothing(checkpoints):
    save(checkpoints, 3)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(checkpoints, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert list(checkpoints.pending_path(1, 4).iterdir()) == []
    assert [(each.step, each.valid) for each in list_checkpoints(checkpoints)] == [(3, True)]


def test_retention_keeps_the_newest_milestones_and_pins(checkpoints):
    retention = Checkpoint(keep=2, keep_every_steps=5, keep_steps=(2,))
    for step in range(1, 10):
        save(checkpoints, step)
        if step == 3:
            checkpoints.pin(3, "a spike followed")
        checkpoints.prune(retention, step)
    assert checkpoints.steps() == [2, 3, 5, 8, 9]


def test_a_later_checkpoint_never_pushes_out_the_one_just_written(checkpoints):
    save(checkpoints, 9)
    save(checkpoints, 4)
    checkpoints.prune(Checkpoint(keep=1), 4)
    assert checkpoints.steps() == [4, 9]


def test_retention_removes_a_damaged_checkpoint_but_never_a_newer_releases(checkpoints):
    for step in (1, 2, 3):
        save(checkpoints, step)
    (checkpoints.path(1) / "manifest.json").write_text('{"version": 3}')
    (checkpoints.path(2) / "manifest.json").write_text('{"version": 1')
    assert checkpoints.prune(Checkpoint(keep=1), 3) == [2]
    assert checkpoints.steps() == [1, 3]
