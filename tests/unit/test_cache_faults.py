"""A cache that is shared, killed in mid-write, damaged, read-only or full."""

import errno
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import convsmith as cs
from convsmith.runtime import binaries
from convsmith.tuning import saved

pytestmark = pytest.mark.usefixtures("cache")
RECORD = saved.Record({"layer": 0}, "mma", {}, 5.0, "quick")


def python(script, *arguments):
    prelude = "import os, sys\nfrom convsmith.runtime import binaries\nfrom convsmith.tuning import saved\n"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", prelude + script, *map(str, arguments)], env=environment, **pipes)


def test_eight_processes_lose_no_full_result():
    script = """
import time
read = saved._read
saved._read = lambda key: (read(key), time.sleep(0.002))[0]  # widens the gap between a read and its write
print(flush=True), sys.stdin.read()
for layer in range(16):
    saved.save(saved.Record({"layer": layer}, "mma", {}, 5.0, "full" if layer % 8 == int(sys.argv[1]) else "quick"))
    assert binaries.cached(f"{layer:040}", lambda: bytes([layer]) * 100_000) == bytes([layer]) * 100_000
"""
    workers = [python(script, number) for number in range(8)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0] * 8
    assert [record.effort for record in saved.records()] == ["full"] * 16
    assert not saved.RESULTS.unfinished() + binaries.BINARIES.unfinished()


def test_a_writer_that_is_killed_leaves_the_old_result_and_no_lock(convsmith):
    saved.save(RECORD)
    script = """
os.fsync = lambda file: (os.truncate(file, 20), os.kill(os.getpid(), 9))
saved.save(saved.Record({"layer": 0}, "simt", {}, 1.0, "full"))
"""
    assert python(script).wait() == -signal.SIGKILL
    assert saved.records() == [RECORD]
    saved.save(better := replace(RECORD, effort="full"))
    assert saved.records() == [better]

    (left,) = saved.RESULTS.unfinished()
    saved.RESULTS.trim(2**30)
    assert left.exists()  # for all that a trim knows, it is still being written
    os.utime(left, (0, 0))
    saved.RESULTS.trim(2**30)
    assert not left.exists()
    left.touch()
    assert "Deleted 2 files" in convsmith("cache clear")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
@pytest.mark.parametrize("step", ["touch", "fsync", "replace"])
def test_a_full_or_read_only_folder_keeps_and_serves_what_it_has(code, step, monkeypatch, convsmith, tmp_path):
    saved.save(RECORD)
    binaries.cached("a" * 40, lambda: b"old")
    saved.export_to(export := tmp_path / "export.json")
    export.write_text(export.read_text().replace("quick", "full"))

    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os if step == "fsync" else Path, step, refuse)
    with pytest.warns(RuntimeWarning, match=f"{os.strerror(code)}.*CONVSMITH_CACHE"):
        saved.save(replace(RECORD, effort="full"))
    with pytest.warns(RuntimeWarning):
        assert binaries.cached("b" * 40, lambda: b"new") == b"new"
    assert os.strerror(code) in convsmith(f"cache import {export}", fails=True)
    assert (saved.records(), binaries.cached("a" * 40, pytest.fail)) == ([RECORD], b"old")
    assert not saved.RESULTS.unfinished()


def test_a_lock_that_cannot_be_made_stops_nothing():
    (saved.RESULTS.folder / ".lock").mkdir(parents=True)
    saved.save(RECORD)
    assert saved.records() == [RECORD]


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, b"[" * 10**5, b'{"format": 1}'], ids=range(4))
def test_a_damaged_result_costs_only_itself(content):
    saved.save(RECORD)
    saved.save(other := replace(RECORD, subject={"layer": 1}))
    saved.RESULTS.path(RECORD.key).write_bytes(content)
    assert saved.records() == [other]
    saved.save(RECORD)
    assert len(saved.records()) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_several_machines_merge_in_any_order(order, convsmith, tmp_path):
    slow, fast, full = RECORD, replace(RECORD, time_us=4.0), replace(RECORD, subject={"layer": 1}, effort="full")
    machines = [[slow, full], [fast, replace(full, effort="quick", time_us=1.0)], []]
    for number, results in enumerate(machines):
        export = {"kind": "convsmith tuning results", "format": 1, "results": list(map(asdict, results))}
        (tmp_path / f"{number}.json").write_text(json.dumps(export))
    files = " ".join(map(str, sorted(tmp_path.glob("*.json"))[::order]))
    assert "not JSON" in convsmith(f"cache import {files} {__file__}", fails=True)
    assert saved.records() == []
    assert json.loads(convsmith(f"cache import {files} --json")) == {"imported": 2, "offered": 4}
    assert sorted(saved.records(), key=lambda record: record.time_us) == [fast, full]


def test_an_export_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(saved.MAX_EXPORT_BYTES + 1)
    with pytest.raises(cs.InvalidProblem, match="the limit is"):
        saved.import_from(tmp_path / "huge")
