import errno
import multiprocessing
import os
import random
import resource
import shutil
import time

import pytest

from model_executor.transfer.folder import FolderConnector
from model_executor.transfer.tier import Tier, seal

SIZE = 8192


def key_of(number):
    return number.to_bytes(32)


def records(numbers):
    made = {key_of(number): bytearray(random.Random(number).randbytes(SIZE)) for number in numbers}
    for key, record in made.items():
        seal(key, record)
    return made


def numbers_in(connector):
    return sorted(int(path.name, 16) for path in connector.folder.glob("?" * 64))


def test_the_limit_holds_for_all_writers_and_the_least_recently_used_go(tmp_path):
    writers = [FolderConnector(str(tmp_path), 20 * SIZE) for _ in range(2)]
    (strangers := writers[0].folder / "notes.txt").write_text("mine")
    for number in range(1, 100):
        writers[number % 2].store(records([number]))
        assert writers[0].contains([key_of(1), key_of(0)]) == [True, False]
        assert len(numbers_in(writers[0])) <= 20
    first, *rest = numbers_in(writers[0])
    assert first == 1 and rest == list(range(100 - len(rest), 100)) and len(rest) >= 17 and strangers.exists()


def test_a_folder_may_be_deleted_or_its_count_damaged_while_in_use(tmp_path):
    connector = FolderConnector(str(tmp_path / "a" / "b"), 10 * SIZE)
    shutil.rmtree(tmp_path / "a")
    assert connector.load([key_of(1)], SIZE) == [None]
    for number in range(30):
        connector.store(records([number]))
        (connector.folder / "bytes").write_bytes(b"7" if number % 2 else b"\xff" * 50)
    assert 8 <= len(numbers_in(connector)) <= 10


def test_the_folder_is_its_owners_alone(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    (own := tmp_path / f"kv-blocks-{os.geteuid()}").mkdir(0o755)
    connector = FolderConnector(str(tmp_path), 1 << 20)
    connector.store(records([1]))
    assert (tmp_path.stat().st_mode & 0o777, own.stat().st_mode & 0o777) == (0o755, 0o700)
    own.rename(tmp_path / "elsewhere")
    own.symlink_to("elsewhere")
    with pytest.raises(ValueError, match="is a link, or belongs to another user"):
        FolderConnector(str(tmp_path), 1 << 20)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert connector.load([key_of(1)], SIZE) == [b""]
    with pytest.raises(ValueError, match="belongs to another user"):
        FolderConnector(str(tmp_path), 1 << 20)


def test_a_write_that_finds_no_room_costs_one_warning_and_leaves_no_file(tmp_path, caplog):
    tier = Tier("kv_offloading_dir", FolderConnector(str(tmp_path), 1 << 20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    tier.connector.store(records([0]))
    made = [records([number]) for number in (1, 2)]
    errors = []
    tier._warnings.give, give = (lambda *arguments: errors.append(arguments)), tier._warnings.give
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))  # which would fail the log's file too
    try:
        for each in made:
            tier.store(each)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for arguments in errors:
        give(*arguments)
    assert len(errors) == 2 and caplog.text.count(os.strerror(errno.EFBIG)) == 1
    assert {path.name for path in tier.connector.folder.iterdir()} <= {"bytes", "lock", key_of(0).hex()}
    tier.store(made[0])
    assert numbers_in(tier.connector) == [0, 1]


def _write_for_ever(folder, made, begun):
    connector = FolderConnector(folder, 40 * SIZE)
    while True:
        for key, record in made.items():
            connector.store({key: record})
            begun.send(None) if key == key_of(0) else None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_that_are_killed_leave_only_whole_records_within_the_limit(tmp_path):
    rng, made, fork = random.Random(0), records(range(100)), multiprocessing.get_context("fork")
    reader = FolderConnector(str(tmp_path), 40 * SIZE)
    for _ in range(15):
        ours, theirs = fork.Pipe()
        writers = [fork.Process(target=_write_for_ever, args=(str(tmp_path), made, theirs)) for _ in range(2)]
        for writer in writers:
            writer.start()
        has_begun = ours.poll(60)
        for writer in writers:
            time.sleep(rng.random() * 0.01)
            writer.kill()
            writer.join()
        assert has_begun
        found = {
            key: record for key, record in zip(made, reader.load(list(made), SIZE), strict=True) if record
        }
        assert 0 < len(found) == len(numbers_in(reader)) <= 40 and all(
            made[key] == found[key] for key in found
        )
    assert len(list(reader.folder.iterdir())) <= 40 + 3
