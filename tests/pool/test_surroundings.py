"""A worker has what ``multiprocessing`` gives a child, and the caller's logging and warnings."""

import logging
import multiprocessing
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

import batchenv
from batchenv.system.host import host
from batchenv.testing import CountingEnv
from tests import scripts

PROBE = """
import logging, multiprocessing, os, sys, warnings
import numpy as np
import batchenv

class Probe(batchenv.testing.CountingEnv):
    def run(self, functions):
        return [functions[0]()]

def ask(env, function):
    return env.callmethod("run", [function])[0]
"""


def run(source, directory):
    return scripts.run(PROBE + textwrap.dedent(source), directory)


@pytest.mark.parametrize("start_method", scripts.START_METHODS)
def test_a_restarted_worker_has_what_the_first_had(start_method, tmp_path):
    source = f"""
        def look():
            filters = [action for action, *_ in warnings.filters]
            levels = logging.getLogger("game").level, np.geterr()
            return sys.argv, os.getcwd(), os.environ["LEVEL"], sys.path, levels, "always" in filters

        logging.getLogger("batchenv").setLevel(logging.ERROR)
        sys.argv += ["--bonus", "5"]
        os.environ["LEVEL"] = "1"
        logging.getLogger("game").setLevel(15)
        np.seterr(divide="raise")
        warnings.simplefilter("always")
        expected = repr(look())
        with batchenv.SubprocEnv(Probe, restarts=1, start_method={start_method!r}) as env:
            assert repr(ask(env, look)) == expected
            sys.argv.pop(), os.chdir("/"), sys.path.pop(), warnings.resetwarnings()
            os.environ["LEVEL"] = "2"
            os.kill(ask(env, os.getpid), 9)
            env.act([0])
            assert "worker_error" in env.get_info()[0]
            assert repr(ask(env, look)) == expected
        print("same")
    """
    assert run(source, tmp_path) == "same\n"


def test_the_interpreters_flags_are_passed_on():
    source = PROBE + "print(ask(batchenv.SubprocEnv(Probe), lambda: sys.flags.optimize))"
    assert subprocess.check_output([sys.executable, "-O", "-c", source], timeout=60).strip() == b"1"


def test_the_objects_of_multiprocessing_are_shared(tmp_path):
    source = """
        from multiprocessing import shared_memory

        def main():
            context = multiprocessing.get_context("spawn")
            queue, value, (mine, theirs) = context.Queue(), context.Value("i"), context.Pipe()
            memory = shared_memory.SharedMemory(create=True, size=1)
            with multiprocessing.Manager() as manager:
                shared = manager.dict()

                def make():
                    shared["a"] = value.value = memory.buf[0] = 7
                    queue.put(7), theirs.send(7)
                    return Probe()

                batchenv.SubprocEnv(make).close()
                again = shared_memory.SharedMemory(memory.name)
                print(shared["a"], value.value, queue.get(timeout=9), mine.recv(), again.buf[0])
            memory.unlink()

        if __name__ == "__main__":
            main()
    """
    assert run(source, tmp_path) == "7 7 7 7 7\n"


def test_warning_filters_hold_for_the_callers_own_categories(tmp_path):
    source = """
        class Wobble(UserWarning):
            pass

        warnings.simplefilter("error", Wobble)
        with batchenv.SubprocEnv(Probe) as env:
            ask(env, lambda: warnings.warn("harmless"))
            try:
                ask(env, lambda: warnings.warn("it wobbles", Wobble))
            except batchenv.SubprocError as error:
                print(error.message.splitlines()[0])
    """
    assert "raised Wobble: it wobbles" in run(source, tmp_path)


class Talker(CountingEnv):
    def act(self, ac):
        log = logging.getLogger("game")
        log.debug("unwanted")
        for line in range(500):
            log.info("line %d %s", line, "." * 500, extra={"level": 3})
        if ac[0]:
            log.error("last words")
            os._exit(1)
        super().act(ac)


def test_records_reach_the_callers_handlers_even_from_a_worker_that_dies(caplog):
    caplog.set_level(logging.INFO)
    with batchenv.SubprocEnv(Talker) as env:
        env.act([0])
        env.observe()
        assert [message.split()[1] for message in caplog.messages] == list(map(str, range(500)))
        assert caplog.records[0].level == 3 and caplog.records[0].process != os.getpid()
        env.act([1])
        with pytest.raises(batchenv.SubprocError):
            env.observe()
    assert caplog.messages[-1] == "last words"


def test_a_handler_that_a_library_adds_on_both_sides_gets_a_record_once(tmp_path):
    library = "import logging, sys; log = logging.getLogger('lib')\n"
    (tmp_path / "lib.py").write_text(library + "log.addHandler(logging.StreamHandler(sys.stdout))")
    source = """
        import lib
        with batchenv.SubprocEnv(Probe) as env:
            ask(env, lambda: lib.log.warning("once"))
    """
    assert run(source, tmp_path) == "once\n"


@pytest.mark.parametrize("start_method", scripts.START_METHODS)
def test_a_child_in_its_own_session_ends_with_the_pool(start_method):
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]

    class Parent(CountingEnv):
        def start(self):
            return [subprocess.Popen(sleep, **host.APART_FROM_CTRL_C).pid]

    with batchenv.SubprocEnv(Parent, start_method=start_method) as env:
        child = psutil.Process(env.callmethod("start")[0])
    scripts.eventually(lambda: scripts.is_gone(child))


@pytest.mark.posix  # Windows does not delete a directory that a process is in
def test_a_restarted_worker_has_the_callers_pipe_and_survives_its_directory(tmp_path, monkeypatch):
    ours, theirs = multiprocessing.get_context("spawn").Pipe()

    def make(rows):
        theirs.send(os.getpid())
        return batchenv.testing.CountingEnv(len(rows))

    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    with batchenv.PoolEnv(make, 1, restarts=1) as env:
        theirs.close()
        monkeypatch.chdir(tmp_path)
        (tmp_path / "gone").rmdir()
        with open(tmp_path / "unrelated", "wb"):
            os.kill(ours.recv(), 9)
            env.act([0])
            env.observe()
        assert ours.poll(10) and (tmp_path / "unrelated").read_bytes() == b""
