// What the gate does at each call that it sees. cmake/gate_calls.cmake generates the entry points, which pass their
// arguments to these hooks. A hook declares only the leading arguments that it needs.
#pragma once

#include <cudaTypedefs.h>

#include <new>
#include <tuple>
#include <utility>

#include "gate/kernels.h"
#include "gate/next.h"
#include "gate/work.h"

/// Defines the exported function `symbol`. It gets that name only in the assembler, since cuda.h has other uses for it.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define PAGEWELL_ENTRY(symbol, per_thread, hook, parameters, ...)                                             \
  [[gnu::visibility("default")]] CUresult entry_##symbol parameters asm(#symbol);                             \
  CUresult entry_##symbol parameters {                                                                        \
    const auto forward = [&] { return PAGEWELL_DRIVER_AS(decltype(&entry_##symbol), #symbol, __VA_ARGS__); }; \
    const auto run = [](const auto&... all) -> decltype(hook(all...)) { return hook(all...); };               \
    return enter(run, Call{per_thread, forward}, __VA_ARGS__);                                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace pagewell::gate {

/// Calls `hook` with as many of the arguments as it takes.
template <class Hook, class... Arguments>
[[gnu::always_inline]] inline CUresult apply_hook(const Hook& hook, const Arguments&... arguments) {
  if constexpr (requires { hook(arguments...); }) {
    return hook(arguments...);
  } else {
    return [&]<std::size_t... kept>(std::index_sequence<kept...>) {
      return apply_hook(hook, std::get<kept>(std::tie(arguments...))...);
    }(std::make_index_sequence<sizeof...(Arguments) - 1>{});
  }
}

template <class Hook, class... Arguments>
[[gnu::always_inline]] inline CUresult enter(const Hook& hook, Call call, const Arguments&... arguments) noexcept {
  if (is_bypassed()) return call();
  try {
    return apply_hook(hook, call, arguments...);
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const Barrier::Abandoned&) {
    return CUDA_ERROR_DEINITIALIZED;
  }
}

// NOLINTBEGIN(readability-identifier-naming): each is named after its call.

// next.cpp

CUresult on_GetProcAddress(Call call, const char* name, void** function, int version, cuuint64_t flags,
                           CUdriverProcAddressQueryResult* status = nullptr);

// contexts.cpp

CUresult create_context(Call call, CUdevice device);
/// In every version the device comes last.
template <class... Arguments>
CUresult on_CtxCreate(Call call, const Arguments&... arguments) {
  return create_context(call, std::get<sizeof...(Arguments) - 1>(std::tie(arguments...)));
}
CUresult on_CtxDestroy(Call call, CUcontext context);
CUresult on_DevicePrimaryCtxRelease(Call call, CUdevice device);
CUresult on_DevicePrimaryCtxReset(Call call, CUdevice device);

// room.cpp

CUresult on_DevicePrimaryCtxRetain(Call call, const CUcontext* context, CUdevice device);
/// Any call that may load code, or take device memory in some other way.
CUresult on_load(Call call);

// streams.cpp

CUresult on_StreamCreate(Call call, const CUstream* stream, unsigned flags);
inline constexpr auto on_StreamCreateWithPriority = on_StreamCreate;
CUresult on_StreamDestroy(Call call, CUstream stream);

// captures.cpp

CUresult on_StreamBeginCapture(Call call, CUstream stream);
inline constexpr auto on_StreamBeginCaptureToGraph = on_StreamBeginCapture;
CUresult on_StreamEndCapture(Call call, CUstream stream);

// kernels.cpp, but for the launches, which are part of their entry points
[[gnu::always_inline]] inline CUresult on_LaunchKernel(Call call, CUfunction kernel, unsigned, unsigned, unsigned,
                                                       unsigned, unsigned, unsigned, unsigned shared_bytes,
                                                       CUstream stream, void** parameters, void** extra = nullptr) {
  if (traffic.counts_kernels.load(std::memory_order_relaxed)) [[unlikely]] {
    ++traffic.kernels;
  }
  return queue_work(call, stream, [&](Named& named) {
    named.add_shared_memory(Bytes{shared_bytes});
    name_parameters(named, kernel, parameters, extra);
  });
}
#define on_LaunchCooperativeKernel on_LaunchKernel
[[gnu::always_inline]] inline CUresult on_LaunchKernelEx(Call call, const CUlaunchConfig* config, CUfunction kernel,
                                                         void** parameters, void** extra) {
  return config != nullptr ? on_LaunchKernel(call, kernel, 0, 0, 0, 0, 0, 0, config->sharedMemBytes, config->hStream,
                                             parameters, extra)
                           : call();
}
CUresult on_ModuleUnload(Call call);
inline constexpr auto on_LibraryUnload = on_ModuleUnload;

// work.cpp

CUresult on_MemcpyBatchAsync(Call call, const CUdeviceptr* to, const CUdeviceptr* from, const std::size_t* sizes,
                             std::size_t count, CUstream stream);
template <class... Rest>
  requires(sizeof...(Rest) > 1)
CUresult on_MemcpyBatchAsync(Call call, const CUdeviceptr* to, const CUdeviceptr* from, const std::size_t* sizes,
                             std::size_t count, const Rest&... rest) {
  return on_MemcpyBatchAsync(call, to, from, sizes, count, stream_among(rest...));
}

template <class Operation, class... Rest>
CUresult on_Memcpy3DBatchAsync(Call call, std::size_t count, const Operation* operations, const Rest&... rest) {
  return queue_work(call, stream_among(rest...), [&](Named& named) {
    if (operations != nullptr) named.add_words(std::as_bytes(std::span{operations, count}));
  });
}

// graphs.cpp

CUresult on_GraphInstantiate(Call call, const CUgraphExec* executable, CUgraph graph);
inline constexpr auto on_GraphInstantiateWithFlags = on_GraphInstantiate;
inline constexpr auto on_GraphInstantiateWithParams = on_GraphInstantiate;
CUresult on_GraphExecUpdate(Call call, CUgraphExec executable, CUgraph graph);
CUresult on_GraphExecChildGraphNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node, CUgraph child);
CUresult on_GraphExecKernelNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node,
                                         const CUDA_KERNEL_NODE_PARAMS_v1* parameters);
CUresult on_GraphExecKernelNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node,
                                         const CUDA_KERNEL_NODE_PARAMS_v2* parameters);
CUresult on_GraphExecMemcpyNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node,
                                         const CUDA_MEMCPY3D* parameters);
CUresult on_GraphExecMemsetNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node,
                                         const CUDA_MEMSET_NODE_PARAMS* parameters);
CUresult on_GraphExecNodeSetParams(Call call, CUgraphExec executable, CUgraphNode node,
                                   const CUgraphNodeParams* parameters);
CUresult on_GraphExecDestroy(Call call, CUgraphExec executable);
CUresult on_GraphLaunch(Call call, CUgraphExec executable, CUstream stream);

// allocations.cpp

CUresult on_MemAlloc(Call call, CUdeviceptr* start, std::size_t size);
CUresult on_MemAllocPitch(Call call, CUdeviceptr* start, std::size_t* pitch, std::size_t width, std::size_t height,
                          unsigned element_size);
CUresult on_MemAllocAsync(Call call, CUdeviceptr* start, std::size_t size, CUstream stream);
CUresult on_MemAllocFromPoolAsync(Call call, CUdeviceptr* start, std::size_t size, CUmemoryPool pool, CUstream stream);
CUresult on_MemFree(Call call, CUdeviceptr start);
CUresult on_MemFreeAsync(Call call, CUdeviceptr start, CUstream given);
CUresult on_MemGetInfo(Call call, std::size_t* free, std::size_t* total);
CUresult on_CtxEnablePeerAccess(Call call, CUcontext peer);

// usage.cpp

CUresult on_MemCreate(Call call, const CUmemGenericAllocationHandle* handle, std::size_t size,
                      const CUmemAllocationProp* properties);
CUresult on_MemRelease(Call call, CUmemGenericAllocationHandle handle);
CUresult on_MemMap(Call call, CUdeviceptr start, std::size_t size, std::size_t offset,
                   CUmemGenericAllocationHandle handle);
CUresult on_MemUnmap(Call call, CUdeviceptr start, std::size_t size);

// ipc.cpp

CUresult on_MemGetAddressRange(Call call, CUdeviceptr* start, std::size_t* size, CUdeviceptr address);
CUresult on_PointerGetAttribute(Call call, void* value, CUpointer_attribute attribute, CUdeviceptr address);
CUresult on_PointerGetAttributes(Call call, unsigned count, const CUpointer_attribute* attributes, void** values,
                                 CUdeviceptr address);
CUresult on_MemRetainAllocationHandle(Call call, const CUmemGenericAllocationHandle* handle, void* address);
CUresult on_MemGetHandleForAddressRange(Call call, void* handle, CUdeviceptr start, std::size_t size);
CUresult on_PointerSetAttribute(Call call, const void* value, CUpointer_attribute attribute, CUdeviceptr address);
CUresult on_IpcGetMemHandle(Call call, CUipcMemHandle* handle, CUdeviceptr address);
CUresult on_IpcOpenMemHandle(Call call, CUdeviceptr* start, const CUipcMemHandle& handle);
CUresult on_IpcCloseMemHandle(Call call, CUdeviceptr start);

/// Any other call that queues work. The types of its arguments tell which are addresses, and which is its stream.
template <class... Arguments>
CUresult on_work(Call call, const Arguments&... arguments) {
  return queue_work(call, stream_among(arguments...), [&](Named& named) { named.add_arguments(arguments...); });
}

/// Any other call that needs what it names to be mapped.
template <class... Arguments>
CUresult on_use(Call call, const Arguments&... arguments) {
  return use_memory(call, [&](Named& named) { named.add_arguments(arguments...); });
}

// NOLINTEND(readability-identifier-naming)

}  // namespace pagewell::gate
