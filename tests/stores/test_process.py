"""Forking and exiting, each in an interpreter of its own."""

import subprocess
import sys
from textwrap import dedent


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


def test_exit_goes_by_stage_and_past_a_failure():
    done = output_of("""
        at_exit(ExitStage.TRACES)(lambda: print("traces"))
        at_exit(ExitStage.TOOLS)(lambda: print("tools"))
        at_exit(ExitStage.RUNS)(lambda: 1 / 0)
        at_exit(ExitStage.CONNECTIONS)(lambda: print("connections"))
    """)
    assert done.stdout.split() == ["tools", "connections", "traces"]
    assert "ZeroDivisionError" in done.stderr
