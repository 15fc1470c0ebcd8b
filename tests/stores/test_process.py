"""Forking and exiting, each in an interpreter of its own."""

import subprocess
import sys
from textwrap import dedent

import pytest


def output_of(script):
    imports = "import gc, os\nfrom covo_fsm._support.process import *\n"
    command = [sys.executable, "-c", imports + dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)


def test_a_child_gets_a_new_value_and_never_collects_its_parents():
    done = output_of("""
        class Socket:
            def __init__(self):
                self.pid = os.getpid()

            def __del__(self):
                print("closed", self.pid == os.getpid(), flush=True)

        socket = PerProcess(Socket)
        if os.fork() == 0:
            print("child", socket.value.pid == os.getpid())
            del socket
            gc.collect()
            os._exit(0)
        os.wait()
        print("parent", socket.value.pid == os.getpid())
        del socket
    """)
    assert done.stdout.splitlines() == ["child True", "closed True", "parent True", "closed True"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows when a thread is gone")
@pytest.mark.parametrize("start", ["on_new_thread", "Worker(bool, 0.05).submit"])
def test_a_fork_waits_for_a_c_library_to_clean_up_after_a_thread(start):
    """As OpenSSL does, under a lock. Here the cleaning up is a sleep of 0.2 s."""
    done = output_of(f"""
        import ctypes, queue, threading, time
        from covo_fsm._support import forks
        from covo_fsm._support.threads import on_new_thread
        from covo_fsm._support.worker import Worker

        forks.LONGEST_WAIT_SECONDS = 50
        libc, key, threads = ctypes.CDLL(None), ctypes.c_uint(), queue.SimpleQueue()
        libc.pthread_key_create(ctypes.byref(key), libc.usleep)

        def use_the_library():
            libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
            threads.put(threading.current_thread())

        {start}(use_the_library)
        thread = threads.get()
        while thread in threading.enumerate():
            time.sleep(0.001)
        if os.fork() == 0:
            os._exit(0)
        print(os.path.exists(f"/proc/self/task/{{thread.native_id}}"))
    """)
    assert done.stdout == "False\n"


def test_a_fork_does_not_wait_for_ever_and_leaves_both_sides_free():
    done = output_of("""
        from covo_fsm._support import forks

        forks.LONGEST_WAIT_SECONDS = 0.01
        with forks.no_fork():
            child = os.fork()
        with forks.no_fork():
            print("parent" if child and os.wait() else "child", flush=True)
    """)
    assert done.stdout.split() == ["child", "parent"]


def test_exit_goes_by_stage_and_past_a_failure():
    done = output_of("""
        at_exit(ExitStage.TRACES)(lambda: print("traces"))
        at_exit(ExitStage.TOOLS)(lambda: print("tools"))
        at_exit(ExitStage.RUNS)(lambda: 1 / 0)
        at_exit(ExitStage.CONNECTIONS)(lambda: print("connections"))
    """)
    assert done.stdout.split() == ["tools", "connections", "traces"]
    assert "ZeroDivisionError" in done.stderr
