"""Calls the CUDA driver as another library would: through `cuGetProcAddress`, and with no help from PyTorch."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
LEGACY_IPC_CAPABLE, RANGE_START = 10, 11
MIB = 1 << 20

# It adds `amount` to each byte. The double knows it by its name, and takes any text that has the heap's own kernel.
_ADD = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry fingerprint() { ret; }
.visible .entry add(.param .u32 amount, .param .align 8 .b8 ends[24]) {
  .reg .u64 size, from, to;
  .reg .u32 value, more;
  .reg .pred done;
  ld.param.u32 more, [amount];
  ld.param.u64 size, [ends];
  ld.param.u64 from, [ends + 8];
  ld.param.u64 to, [ends + 16];
next:
  setp.eq.u64 done, size, 0;
  @done ret;
  ld.global.u8 value, [from];
  add.u32 value, value, more;
  st.global.u8 [to], value;
  add.u64 from, from, 1;
  add.u64 to, to, 1;
  sub.u64 size, size, 1;
  bra next;
}
"""


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def driver():
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def entry(name, version=12000, per_thread=False):
    found = c_void_p()
    assert driver().cuGetProcAddress_v2(name.encode(), byref(found), version, c_uint64(2 * per_thread), None) == 0
    return ctypes.CFUNCTYPE(c_int)(found.value)


def status(name, *arguments):
    """A plain number goes as 64 bits, which suits a narrower parameter too."""
    return entry(name)(*(c_uint64(one) if isinstance(one, int) else one for one in arguments))


def call(name, *arguments):
    result = status(name, *arguments)
    assert result == 0, f"{name} gave {result}"


def made(name, *arguments):
    handle = c_uint64()
    call(name, byref(handle), *arguments)
    return handle.value


def start():
    call("cuInit", 0)
    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", 0))


def new_stream():
    return made("cuStreamCreate", 1)


def fill(address, value, size=64, stream=0):
    call("cuMemsetD8Async", address, value, size, stream)


def read(address, size=64):
    """The different values of these bytes."""
    call("cuCtxSynchronize")
    host = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH", host, address, size)
    return set(host.raw)


@functools.cache
def _add_kernel():
    return made("cuModuleGetFunction", made("cuModuleLoadData", _ADD), b"add")


def launcher(amount, source, destination, size=64, stream=0, shared=0):
    """A function that launches the kernel, and gives the status."""
    parameters = c_int(amount), (c_uint64 * 3)(size, source, destination)
    pointers = (c_void_p * 2)(*map(ctypes.addressof, parameters))
    kernel = _add_kernel()
    return lambda _=parameters: status("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, shared, stream, pointers, None)


def add(*arguments, **options):
    assert launcher(*arguments, **options)() == 0


def graph_of(work):
    """Captures `work(stream)`. Only the executable is kept, as in most programs."""
    _add_kernel()
    stream, graph = new_stream(), c_void_p()
    call("cuStreamBeginCapture", stream, 2)
    work(stream)
    call("cuStreamEndCapture", stream, byref(graph))
    executable = made("cuGraphInstantiateWithFlags", graph, 0)
    call("cuGraphDestroy", graph)
    return executable


def range_around(address):
    start, size = c_uint64(), c_size_t()
    call("cuMemGetAddressRange", byref(start), byref(size), address)
    return start.value, size.value


def export(address):
    """What programs send: the handle of the allocation around the address, and the offset in it."""
    start, handle = range_around(address)[0], IpcHandle()
    call("cuIpcGetMemHandle", byref(handle), start)
    return bytes(handle), address - start


def open_handle(handle):
    return made("cuIpcOpenMemHandle", IpcHandle.from_buffer_copy(handle), 1)


def memory():
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo", byref(free), byref(total))
    return free.value, total.value
