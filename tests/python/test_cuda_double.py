"""The double of the CUDA driver refuses what the real one does. Other tests rely on that."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest
from cuda_double import double, on_driver, stalled

NOT_INITIALIZED, INVALID_CONTEXT, NOT_READY = 3, 201, 600
UNSUPPORTED, INVALIDATED, UNJOINED, ISOLATION, IMPLICIT, CAPTURED_EVENT = 900, 901, 904, 905, 906, 907
BLOCKING, NON_BLOCKING = 0, 1
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2
SIZE = c_size_t(4096)


def made(call, *arguments):
    handle = c_void_p()
    assert call(byref(handle), *arguments) == 0
    return handle


def enter_context():
    assert double.cuInit(0) == 0
    context = made(double.cuDevicePrimaryCtxRetain, 0)
    assert double.cuCtxSetCurrent(context) == 0
    return context


def new_stream(flags=NON_BLOCKING):
    return made(double.cuStreamCreate, flags)


def event_on(stream):
    event = made(double.cuEventCreate, 0)
    assert double.cuEventRecord(event, stream) == 0
    return event


def capturing(mode, flags=NON_BLOCKING):
    stream = new_stream(flags)
    assert double.cuStreamBeginCapture_v2(stream, mode) == 0
    return stream


def end_capture(stream):
    return double.cuStreamEndCapture(stream, byref(c_void_p()))


def status_of_a_fork(work):
    process = multiprocessing.Process(target=lambda: os._exit(work()))
    process.start()
    process.join()
    return process.exitcode


@on_driver
def test_what_invalidates_even_a_relaxed_capture():
    context = enter_context()
    earlier = event_on(new_stream())
    for call, refusal in [
        (double.cuStreamQuery, UNSUPPORTED),
        (double.cuStreamSynchronize, UNSUPPORTED),
        (lambda stream: double.cuStreamGetId(stream, byref(c_uint64())), UNSUPPORTED),
        (lambda _: double.cuCtxSynchronize(), UNSUPPORTED),
        (lambda _: double.cuCtxRecordEvent(context, earlier), UNSUPPORTED),
        (lambda stream: double.cuEventQuery(event_on(stream)), CAPTURED_EVENT),
        (lambda stream: double.cuEventSynchronize(event_on(stream)), CAPTURED_EVENT),
        (lambda stream: double.cuStreamWaitEvent(stream, earlier, 0), ISOLATION),
    ]:
        stream = capturing(RELAXED)
        assert (call(stream), end_capture(stream)) == (refusal, INVALIDATED)


@on_driver
def test_the_legacy_stream_conflicts_with_the_capture_of_a_blocking_one():
    enter_context()
    event = event_on(None)
    for flags, refusal, ending in [(NON_BLOCKING, 0, 0), (BLOCKING, IMPLICIT, INVALIDATED)]:
        stream = capturing(RELAXED, flags)
        assert (double.cuStreamIsCapturing(None, byref(c_int())), end_capture(stream)) == (refusal, 0)
        stream = capturing(RELAXED, flags)
        assert (double.cuEventRecord(event, None), end_capture(stream)) == (refusal, ending)


@on_driver
def test_unsafe_calls_follow_the_modes_of_the_capture_and_the_thread():
    enter_context()
    event = event_on(new_stream())

    def query(thread_mode):
        assert double.cuThreadExchangeStreamCaptureMode(byref(c_int(thread_mode))) == 0
        return double.cuEventQuery(event)

    with ThreadPoolExecutor(1) as other:
        for mode, thread_mode, same_thread, refused in [
            (GLOBAL, GLOBAL, False, True),
            (GLOBAL, THREAD_LOCAL, False, False),
            (THREAD_LOCAL, GLOBAL, False, False),
            (THREAD_LOCAL, GLOBAL, True, True),
            (GLOBAL, RELAXED, True, False),
            (RELAXED, GLOBAL, True, False),
        ]:
            stream = capturing(mode)
            result = query(thread_mode) if same_thread else other.submit(query, thread_mode).result()
            assert (result, end_capture(stream)) == ((UNSUPPORTED, INVALIDATED) if refused else (0, 0))


@pytest.mark.parametrize("joined", [True, False])
@on_driver
def test_a_stream_that_a_capture_forks_to_must_join_it_again(joined):
    enter_context()
    memory, side = made(double.cuMemAlloc_v2, SIZE), new_stream()
    origin = capturing(GLOBAL)
    assert double.cuStreamWaitEvent(side, event_on(origin), 0) == 0
    assert double.cuMemsetD8Async(memory, 1, SIZE, side) == 0
    if joined:
        assert double.cuStreamWaitEvent(origin, event_on(side), 0) == 0
    assert end_capture(origin) == (0 if joined else UNJOINED)
    assert c_int.from_address(memory.value).value == 0


@on_driver
def test_work_waits_for_its_stream_its_events_and_the_legacy_stream():
    enter_context()
    memory = made(double.cuMemAlloc_v2, SIZE)
    busy, waiting, blocking, free = new_stream(BLOCKING), new_stream(), new_stream(BLOCKING), new_stream()
    with stalled(busy):
        assert double.cuStreamWaitEvent(waiting, event_on(busy), 0) == 0
        assert double.cuMemsetD8Async(memory, 255, SIZE, waiting) == 0
        events = [event_on(stream) for stream in (waiting, None, blocking, free)]
        assert [double.cuEventQuery(event) for event in events] == [NOT_READY] * 3 + [0]
        assert c_int.from_address(memory.value).value == 0
    assert c_int.from_address(memory.value).value == -1


@on_driver
def test_a_destroyed_streams_handle_comes_back_with_another_id_and_until_then_aborts():
    def identify(stream):
        return stream.value, made(lambda number: double.cuStreamGetId(stream, number)).value

    def use_after_destroying():
        enter_context()
        double.cuStreamDestroy_v2(stream := new_stream())
        return double.cuStreamQuery(stream)

    assert status_of_a_fork(use_after_destroying) == -signal.SIGABRT
    enter_context()
    handle, number = identify(first := new_stream())
    assert double.cuStreamDestroy_v2(first) == 0
    assert identify(new_stream()) == (handle, number + 1)


@on_driver
def test_calls_need_a_start_in_this_process_and_a_context():
    assert double.cuCtxSynchronize() == NOT_INITIALIZED
    assert (double.cuInit(0), double.cuCtxSynchronize()) == (0, INVALID_CONTEXT)
    assert status_of_a_fork(lambda: double.cuInit(0)) == NOT_INITIALIZED
