"""`torch.npu`, with byte tensors and a pluggable allocator only.

Launches wait in a host queue until somebody empties it, the laziest order that torch_npu allows. The queue needs the
GIL, as the real one does when it compiles an operator, and the allocator is called with the GIL held.
"""

import atexit
import collections
import contextlib
import ctypes
import itertools
import threading
import types
from ctypes import byref, c_bool, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

LIBRARIES = Path(__file__).with_name("lib")
acl = ctypes.CDLL(str(LIBRARIES / "libacl_rt.so"))
acl.acl_stand_in_violations.restype = ctypes.c_char_p
_native = ctypes.PyDLL(str(LIBRARIES / "libtorch_npu.so"))

SETTERS = {
    *("set_init_fn", "set_reset_fn", "set_memory_fraction_fn", "set_base_alloc_fn", "set_record_stream_fn"),
    *("set_erase_stream_fn", "set_get_device_stats_fn", "set_reset_peak_status_fn"),
    *("set_begin_allocate_to_pool", "set_end_allocate_to_pool_fn", "set_release_pool"),
}
UNTOUCHED = -7  # In the words of `stats_words` that the hook has not written.

queues = [collections.deque(), collections.deque()]
_streams = [[], []]
_issuing = threading.RLock()
_pools = itertools.count(1)
_hooks = {}
_started = False


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_thread = _Thread()


def _check(status):
    if status:
        raise RuntimeError(f"ACL error {status}: {acl.acl_stand_in_violations().decode()}")


def _call(caller, hook, *arguments):
    function = getattr(_native, caller)
    function.restype = ctypes.c_char_p
    if failure := function(c_void_p(_hooks[hook]), *arguments):
        raise RuntimeError(failure.decode())


def _start():
    global _started
    if not _started:
        _started = True
        acl.aclInit(None)
        for device in (0, 1):
            Stream(device)
    _check(acl.aclrtSetDevice(_thread.device))


@atexit.register
def _shut_down():
    if _started:
        synchronize()
        _call("call_with_int", "set_reset_fn", 0)
        acl.aclFinalize()


def _empty_queue(every_device):
    """False if a launch has failed, which is said once."""
    context, succeeded = c_void_p(), True
    acl.aclrtGetCurrentContext(byref(context))
    with _issuing:
        for device in (0, 1) if every_device else (_thread.device,):
            acl.aclrtSetDevice(device)
            while queues[device]:
                succeeded &= not queues[device].popleft()()
    acl.aclrtSetCurrentContext(context)
    return succeeded


class _Host(ctypes.Structure):
    _fields_ = (
        ("current_stream", ctypes.CFUNCTYPE(c_int64, c_int)),
        ("handle_of", ctypes.CFUNCTYPE(c_void_p, c_int, c_int64)),
        ("empty_queue", ctypes.CFUNCTYPE(c_bool, c_bool)),
    )


_callbacks = (
    lambda device: current_stream(device).id,
    lambda device, id: _streams[device][id].handle.value,
    _empty_queue,
)
_host = _Host(*(kind(callback) for (_, kind), callback in zip(_Host._fields_, _callbacks, strict=True)))
_native.set_host(byref(_host))


class NPUPluggableAllocator:
    def __init__(self, path, allocate, free):
        library = ctypes.CDLL(path)
        functions = {"allocate": getattr(library, allocate), "free": getattr(library, free)}
        self.hooks = {name: ctypes.cast(function, c_void_p).value for name, function in functions.items()}

    def allocator(self):
        return types.SimpleNamespace(
            **{name: lambda hook, name=name: self.hooks.update({name: hook}) for name in SETTERS}
        )


def change_current_allocator(allocator):
    global _hooks
    if _started or _hooks:
        raise RuntimeError("Can't swap an already initialized allocator")
    _hooks = allocator.hooks


def is_available():
    return True


def is_initialized():
    return _started


def device_count():
    return 2


def current_device():
    return _thread.device


def set_device(device):
    _thread.device = device
    _start()


class Stream:
    def __init__(self, device=None):
        _start()
        self.device = _thread.device if device is None else device
        self.id, self.handle = len(_streams[self.device]), c_void_p()
        _check(acl.aclrtSetDevice(self.device) or acl.aclrtCreateStream(byref(self.handle)))
        _streams[self.device].append(self)
        _start()

    def launch(self, function, *arguments):
        queues[self.device].append(lambda: function(*arguments, self.handle))

    def synchronize(self):
        _check(not _empty_queue(True) or acl.aclrtSetDevice(self.device) or acl.aclrtSynchronizeStream(self.handle))
        _start()


def current_stream(device=None):
    device = _thread.device if device is None else device
    return _thread.streams.get(device) or _streams[device][0]


@contextlib.contextmanager
def stream(new):
    old, _thread.streams[new.device] = current_stream(new.device), new
    try:
        yield
    finally:
        _thread.streams[new.device] = old


def synchronize():
    _start()
    _check(not _empty_queue(True) or acl.aclrtSynchronizeDevice())


class Tensor:
    pointer = None

    def __init__(self, size):
        _start()
        self.size, self._stream, pointer = size, current_stream(), c_void_p()
        _call("call_allocate", "allocate", c_size_t(size), self._stream.device, self._stream.handle, byref(pointer))
        self.pointer = pointer

    def free(self, on_own_thread=False):
        pointer, self.pointer = self.pointer, None
        if pointer:
            where = self._stream.device, self._stream.handle
            _call("call_free", "free", pointer, c_size_t(self.size), *where, c_bool(on_own_thread))

    __del__ = free

    def fill_(self, value):
        """Kernels may write 32 bytes past the end."""
        size = c_size_t(self.size + 32)
        current_stream().launch(acl.aclrtMemsetAsync, self.pointer, size, value, size)
        return self

    def copy_(self, source):
        size = c_size_t(self.size)
        current_stream().launch(acl.aclrtMemcpyAsync, self.pointer, size, source.pointer, size, 3)
        return self

    def record_stream(self, user):
        _call("call_record_stream", "set_record_stream_fn", self.pointer, user.device, c_int64(user.id))

    def block_size(self):
        size = c_size_t()
        _call("call_base", "set_base_alloc_fn", self.pointer, byref(size))
        return size.value

    def is_all(self, value):
        current_stream().synchronize()
        buffer, size = ctypes.create_string_buffer(self.size), c_size_t(self.size)
        _check(acl.aclrtMemcpy(buffer, size, self.pointer, size, 2))
        return buffer.raw == bytes([value]) * self.size


class NPUGraph:
    def __init__(self):
        self._pool, self._graph = (_thread.device, c_int64(next(_pools))), c_void_p()

    @contextlib.contextmanager
    def capture(self):
        side = Stream()
        synchronize()
        _call("call_begin_pool", "set_begin_allocate_to_pool", *self._pool, side.handle)
        _check(acl.aclmdlRICaptureBegin(side.handle, 0))
        with stream(side):
            yield
        _check(not _empty_queue(False) or acl.aclmdlRICaptureEnd(side.handle, byref(self._graph)))
        _call("call_with_pool", "set_end_allocate_to_pool_fn", *self._pool)

    def replay(self):
        current_stream().launch(acl.aclmdlRIExecuteAsync, self._graph)

    def reset(self):
        _call("call_with_pool", "set_release_pool", *self._pool)


def empty_cache():
    _call("call_with_int", "set_reset_fn", 1)


def reset_peak_memory_stats(device=0):
    _call("call_with_int", "set_reset_peak_status_fn", device)


def set_per_process_memory_fraction(fraction):
    _start()
    _call("call_fraction", "set_memory_fraction_fn", c_double(fraction), _thread.device)


def stats_words(device=0):
    words = (c_int64 * 160)(*[UNTOUCHED] * 160)
    _call("call_stats", "set_get_device_stats_fn", device, words)
    return list(words)
