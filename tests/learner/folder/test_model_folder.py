"""A model folder is always whole, stays inside itself, and knows its base."""

import errno
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import threading
import time
from pathlib import Path

import pytest

from avalanche_isolation import IsolationError, _files
from avalanche_isolation.learner.folder import tasks
from avalanche_isolation.learner.learn import call
from tests.benchmarks import tiny_models
from tests.experiments.helpers import command
from tests.learner import helpers as h


def state(folder, made):
    known = h.learner(folder).tasks
    return known and h.answers(folder, made.more / "pink/00.png"), known


@pytest.fixture(params=["first", "learn", "forget", "merge", "shared"])
def change(request, made, tmp_path):
    """A folder, and a call that changes it."""
    folder, kind = tmp_path / "model", request.param
    if kind != "first":
        start = request.getfixturevalue("scratch") if kind == "shared" else made.zoo
        shutil.copytree(start, folder)
    if kind == "merge":
        h.learner(tmp_path / "other").learn(made.more, backbone=made.base)
    return folder, {
        "first": lambda at: h.learner(at).learn(made.more, backbone=made.base),
        "learn": lambda at: h.learner(at).learn(made.more),
        "merge": lambda at: h.learner(at).merge(tmp_path / "other"),
    }.get(kind, lambda at: h.learner(at).forget("warm"))


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(made, change, tmp_path):
    (folder, call), moments = change, []
    before = state(folder, made)

    def watched(function):
        def copy_first(*arguments, **options):
            if folder.exists():  # A kill would leave the folder as it is now.
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return function(*arguments, **options)

        return copy_first

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "unlink", "fsync":
            patch.setattr(os, name, watched(getattr(os, name)))
        call(folder)
    after, found = state(folder, made), [state(each, made) for each in moments]
    old = found.count(before)
    assert 0 < old < len(found)
    assert found == [before] * old + [after] * (len(found) - old)
    call(moments[old - 1])  # The next writer finishes the job, and clears up.
    assert h.files(moments[old - 1]) == h.files(folder)
    with pytest.raises(IsolationError):  # Even a writer that is refused clears up.
        h.learner(moments[old]).forget("no such task")
    assert h.files(moments[old]) == h.files(folder)


@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_the_old_model(made, change):
    folder, call = change
    before, names = state(folder, made), h.files(folder)
    for room in itertools.count():
        left = iter(range(room))

        def sync(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            try:
                call(folder)
                break
            except (OSError, IsolationError) as error:
                assert "No space left" in str(error)
        assert (state(folder, made), h.files(folder)) == (before, names)
    assert room >= 2
    assert state(folder, made) != before


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backbone", [None, "mlp"])
def test_two_processes_that_learn_at_once_are_both_kept(made, tmp_path, backbone):
    context = multiprocessing.get_context("fork")
    both_trained, train = context.Barrier(2, timeout=120), call.train_task

    def learn(source):
        def together(job):
            call.train_task = train
            return (train(job), both_trained.wait())[0]

        call.train_task = together
        options = {"backbone": backbone or made.base, "image_size": 16, "epochs": 20}
        h.learner(tmp_path / "zoo").learn(source, **options)

    jobs = [context.Process(target=learn, args=[s]) for s in (made.warm, made.cold)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0]
    assert h.accuracy(h.answers(tmp_path / "zoo", [made.warm, made.cold])) > 0.9


@pytest.mark.skipif(os.name != "posix", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_learner_that_was_made_before_a_fork_can_write(zoo):
    learner = h.learner(zoo)
    learner.forget("cold")
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=learner.forget, args=["warm"])).start()
    child.join()
    assert (child.exitcode, learner.tasks) == (0, {})


def test_a_learner_that_was_sent_to_another_process_or_thread_can_write(zoo):
    learner = h.learner(zoo)
    pickle.loads(pickle.dumps(learner)).forget("cold")
    (thread := threading.Thread(target=learner.forget, args=["warm"])).start()
    thread.join()
    assert learner.tasks == {}


@pytest.fixture
def open_files(monkeypatch):
    """Act as Windows does: for each name here, so many uses of that file fail."""
    refusals = {}

    def refusing(function, place):
        def attempt(*arguments, **options):
            if refusals.get(name := Path(arguments[place]).name):
                refusals[name] -= 1
                raise PermissionError(errno.EACCES, "Access is denied", name)
            return function(*arguments, **options)

        return attempt

    monkeypatch.setattr(_files, "_OPEN_FILES_ARE_LOCKED", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(os, "replace", refusing(os.replace, 1))
    monkeypatch.setattr(os, "unlink", refusing(os.unlink, 0))
    return refusals


def test_a_learn_waits_until_a_reader_closes_the_manifest(made, zoo, open_files):
    open_files["model.json"] = 1000
    with pytest.warns(UserWarning, match="Waiting for another program to close"):
        h.learner(zoo).learn(made.more)
    assert set(h.learner(zoo).tasks) == {"warm", "cold", "more"}


@pytest.mark.filterwarnings("ignore:Waiting for another program")
def test_a_manifest_that_is_never_closed_leaves_the_old_model(zoo, open_files):
    open_files["model.json"], before = float("inf"), h.files(zoo)
    with pytest.raises(PermissionError, match=r"model\.json"):
        h.learner(zoo).forget("warm")
    assert (h.files(zoo), set(h.learner(zoo).tasks)) == (before, {"warm", "cold"})


def test_a_reader_waits_while_the_manifest_is_replaced(zoo, open_files, monkeypatch):
    def refuse_once(path):
        if errors:
            raise errors.pop()
        return read(path)

    read, errors = Path.read_bytes, [PermissionError(errno.EACCES, "Access is denied")]
    monkeypatch.setattr(Path, "read_bytes", refuse_once)
    assert set(h.learner(zoo).tasks) == {"warm", "cold"}


def test_a_forgotten_file_that_is_open_is_deleted_later(made, zoo, open_files):
    open_files[h.task_file(zoo, "warm").name] = float("inf")
    with pytest.warns(UserWarning, match=r"warm\.\w+\.safetensors is not deleted"):
        h.learner(zoo).forget("warm")
        h.learner(zoo).learn(made.more)
    assert set(h.learner(zoo).tasks) == {"cold", "more"}
    open_files.clear()
    h.learner(zoo).forget("more")
    assert [name[:5] for name in os.listdir(zoo / "tasks")] == ["cold."] * 2
    assert not (zoo / ".pending").exists()


def test_a_reader_sees_one_state_though_the_folder_changes(made, zoo, monkeypatch):
    before, read = h.answers(zoo, made.inputs), tasks.read_tree
    stream = h.learner(zoo).stream(made.inputs, window=4)
    first = next(stream)

    def forget_first(*arguments):
        monkeypatch.undo()
        h.learner(zoo).forget("warm")
        return read(*arguments)

    monkeypatch.setattr(tasks, "read_tree", forget_first)
    assert {p.task for p in h.answers(zoo, made.inputs)} == {"cold"}
    assert [p[:3] for p in (first, *stream)] == [p[:3] for p in before]


@pytest.mark.slow
def test_no_name_becomes_a_path_or_meets_another(made, tmp_path):
    folder = tmp_path / "deep" / "zoo"
    names = [
        "../../up",
        str(tmp_path / "root"),
        "..",
        "a\\b",
        "con",
        "Cold",
        "cold",
        "鳥",
    ]
    for name in names:
        h.learner(folder).learn(made.cold, task=name, backbone=made.base)
    assert set(h.learner(folder).tasks) == set(names)
    assert len({name.casefold() for name in os.listdir(folder / "tasks")}) == 2 * len(
        names
    )
    assert all(p == "deep" or p.startswith("deep/zoo") for p in h.files(tmp_path))
    assert h.answers(folder, made.cold, task="../../up")[0].task == "../../up"
    for name in "", "two\nlines", "x" * 201:
        with pytest.raises(IsolationError, match="no name for a task"):
            h.learner(folder).learn(made.cold, task=name)


def test_a_journal_cannot_make_a_writer_delete_other_files(zoo, tmp_path):
    (kept := tmp_path / "kept.safetensors").touch()
    (zoo / "notes.txt").touch()
    (zoo / ".pending").write_text(f"../kept.safetensors\n{kept}\nnotes.txt")
    h.learner(zoo).forget("warm")
    assert kept.exists() and (zoo / "notes.txt").exists()


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.json", lambda b: b[:50], "it is damaged"),
        (
            "model.json",
            lambda b: b.replace(b'"version": ', b'"version": 9'),
            "upgrade",
        ),
        ("model.json", lambda b: b.replace(b'"id": "', b'"id": "../'), "it is damaged"),
        ("tasks/warm.????????.safetensors", lambda b: b[:-9], "truncated"),
        (
            "base/model.safetensors",
            lambda b: b[:-4] + b"abcd",
            "not the files of tiny-vit",
        ),
    ],
)
def test_a_damaged_file_is_named(made, zoo, name, edit, message):
    (file,) = zoo.glob(name)
    file.write_bytes(edit(file.read_bytes()))
    ended = command("predict", zoo, made.warm)
    assert ended.status == 2
    assert message in ended.err


def test_a_task_whose_file_is_lost_can_be_forgotten(made, zoo):
    shutil.copy(h.task_file(zoo, "cold"), h.task_file(zoo, "warm"))
    with pytest.raises(IsolationError, match="not the file that model"):
        h.answers(zoo, made.cold)
    h.learner(zoo).forget("warm")
    assert h.accuracy(h.answers(zoo, made.cold)) == 1


def test_a_published_base_is_pinned_and_works_offline(made, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    cached, zoo = tmp_path / "hub/models--owner--pinned", tmp_path / "zoo"
    old, new = (cached / "snapshots" / (digit * 40) for digit in "12")
    shutil.copytree(made.base, old)
    tiny_models.timm_model(new, seed=2)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(old.name)
    h.learner(zoo).learn(made.warm, backbone="owner/pinned")
    assert [name[:10] for name in h.files(zoo)] == [
        "model.json",
        "tasks",
        *["tasks/warm"] * 2,
    ]
    assert json.loads((zoo / "model.json").read_text())["base"]["revision"] == old.name

    (cached / "refs/main").write_text(new.name)  # The owner publishes other weights.
    h.learner(zoo).learn(made.cold, backbone="owner/pinned")
    assert h.answers(zoo, made.inputs) == h.answers(made.zoo, made.inputs)
    with pytest.raises(IsolationError, match=r"not on owner/pinned@2+ "):
        h.learner(zoo).learn(made.more, backbone=f"owner/pinned@{new.name}")
    shutil.copy(new / "model.safetensors", old)
    with pytest.raises(IsolationError, match="not the files of owner/pinned"):
        h.answers(zoo, made.warm)
