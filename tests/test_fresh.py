import asyncio
import threading

from covo_fsm._support.callbacks import fresh


async def test_a_value_is_itself():
    assert await fresh("key") == "key"


async def test_a_sync_function_is_asked_each_time_and_off_the_loop():
    first, second = [await fresh(threading.current_thread) for _ in range(2)]
    assert first is not second
    assert threading.current_thread() not in (first, second)


async def test_an_async_function_runs_on_the_callers_loop_however_it_is_wrapped():
    async def loop():
        return asyncio.get_running_loop()

    assert await fresh(loop) is await fresh(lambda: loop()) is asyncio.get_running_loop()
