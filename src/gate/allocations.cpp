#include "gate/allocations.h"

#include <cstdlib>
#include <map>
#include <set>

#include "base/finally.h"
#include "base/range_map.h"
#include "gate/callers.h"
#include "gate/captures.h"
#include "gate/hooks.h"
#include "gate/room.h"
#include "gate/streams.h"
#include "gate/usage.h"

namespace pagewell::gate {
namespace {

constexpr Bytes pitch_alignment = 512_B;

thread_local bool passing_through = false;

/// The gate's own streams.
enum class Purpose : std::uint8_t {
  idle,   // It never gets work, so what is ready for it is ready for every stream.
  relay,  // It waits for streams that the heap cannot follow.
};

struct Served {
  struct Block {
    Bytes size{};
    int device = 0;
  };

  Mutex mutex;
  std::map<Address, Block> blocks PAGEWELL_GUARDED_BY(mutex);
  std::multimap<int, Address> unwaited PAGEWELL_GUARDED_BY(mutex);  // By device. They were freed during a capture.
  std::map<std::pair<int, Purpose>, CUstream> own_streams PAGEWELL_GUARDED_BY(mutex);
  std::set<int> reset_devices PAGEWELL_GUARDED_BY(mutex);
};

// NOLINTNEXTLINE(concurrency-mt-unsafe): it is read as the gate loads, since a program may clear its environment.
const bool all_memory = std::getenv("PAGEWELL_RUN_ALL_MEMORY") != nullptr;

bool serves(const std::optional<Context>& context) {
  if (!all_memory || passing_through || !context || !context->primary) return false;
  const int device = context->device;
  auto& served = the<Served>();
  const MutexLock lock{served.mutex};
  return !served.reset_devices.contains(device);
}

/// Their memory goes to network cards and other processes in ways that the heap cannot follow.
bool keeps_its_own_memory(const std::string& library) {
  return library.starts_with("libnccl") || library.starts_with("libnvshmem");
}

/// Null if the driver fails.
CUstream own_stream(int device, Purpose purpose) {
  const InContext entered{primary_context(device)};
  auto& served = the<Served>();
  const MutexLock lock{served.mutex};
  CUstream& stream = served.own_streams[{device, purpose}];
  if (stream == nullptr) PAGEWELL_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

/// Programs count on `cuMemFree` to wait for the device. That would break a capture, so the block then waits instead.
void free_unwaited(int device) {
  auto& served = the<Served>();
  {
    const MutexLock lock{served.mutex};
    if (!served.unwaited.contains(device)) return;
  }
  if (!hold_captures(device)) return;
  std::vector<Address> blocks;
  {
    const Finally release{[device] { release_captures(device); }};
    {
      const MutexLock lock{served.mutex};
      for (auto [at, end] = served.unwaited.equal_range(device); at != end; ++at) blocks.push_back(at->second);
      served.unwaited.erase(device);
    }
    const InContext entered{primary_context(device)};
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // Another device may be capturing.
    PAGEWELL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
    PAGEWELL_DRIVER_AS(CUresult(*)(), "cuCtxSynchronize");  // If it fails, no work will run any more.
    PAGEWELL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  }
  for (const Address block : blocks) client()->free(device, block, std::nullopt);
}

void free_after_device(int device, Address start) {
  {
    auto& served = the<Served>();
    const MutexLock lock{served.mutex};
    served.unwaited.emplace(device, start);
  }
  free_unwaited(device);
}

/// Empty unless the heap of that device can follow the stream's work.
std::optional<Order> order_of(int device, CUstream stream) {
  if (stream != nullptr) {
    return follow(device, handle_of(stream)) ? std::optional{Order{handle_of(stream), false}} : std::nullopt;
  }
  const std::optional<Context> context = current_context();
  return context && context->primary && context->device == device ? std::optional{Order{}} : std::nullopt;
}

/// A stream that the heap can follow, and that now waits for the work queued on `stream`.
std::optional<Order> relay(int device, CUstream stream) {
  CUstream own = own_stream(device, Purpose::relay);
  const std::optional<KnownStream> known = find_stream(stream);
  std::optional<InContext> entered;
  if (known) entered.emplace(known->context.handle);
  CUevent event = nullptr;
  if (own == nullptr || PAGEWELL_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return {};
  const bool waits = PAGEWELL_DRIVER(cuEventRecord, event, stream) == CUDA_SUCCESS &&
                     PAGEWELL_DRIVER(cuStreamWaitEvent, own, event, 0) == CUDA_SUCCESS;
  PAGEWELL_DRIVER(cuEventDestroy, event);
  return waits ? std::optional{Order{handle_of(own)}} : std::nullopt;
}

/// With no `order`, the memory is ready for all streams.
CUresult serve(int device, CUdeviceptr* start, Bytes size, std::optional<Order> order) {
  const Client* const heap = load_client();
  if (heap == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  free_unwaited(device);
  if (!order) {
    CUstream idle = own_stream(device, Purpose::idle);
    if (idle == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
    order = {handle_of(idle)};
  }
  Address address{};
  const Outcome outcome = heap->allocate(device, size, *order, &address);
  if (outcome != Outcome::done) return result_of(outcome);
  auto& served = the<Served>();
  const MutexLock lock{served.mutex};
  served.blocks[address] = {.size = size, .device = device};
  *start = raw(address);
  return CUDA_SUCCESS;
}

/// The device of the served block that starts there, which the program then no longer has.
std::optional<int> take_served(Address start) {
  if (!all_memory) return {};
  auto& served = the<Served>();
  const MutexLock lock{served.mutex};
  const auto node = served.blocks.extract(start);
  return node ? std::optional{node.mapped().device} : std::nullopt;
}

CUresult allocate_in_order(Call call, CUdeviceptr* start, Bytes size, CUstream given, bool servable) {
  CUstream stream = call.resolve(given);
  if (start == nullptr || size == 0_B || is_capturing(stream)) return call();  // A graph has memory of its own.
  const std::optional<KnownStream> known = find_stream(stream);
  const std::optional<Context> context = known ? known->context : current_context();
  if (servable && serves(context)) {
    // The heap gives a stream the blocks that were freed under its handle, which is right only for the same stream.
    const bool recycled = known && known->recycled;
    return serve(context->device, start, size, recycled ? std::nullopt : order_of(context->device, stream));
  }
  const CUresult result = on_work(call, given);
  if (result == CUDA_SUCCESS && context) count_allocation(*context, {Address{*start}, size}, calling_library());
  return result;
}

}  // namespace

bool pass_through(bool on) { return std::exchange(passing_through, on); }

std::optional<Range> find_served(Address address) {
  if (!all_memory) return {};
  auto& served = the<Served>();
  const MutexLock lock{served.mutex};
  return range_covering(served.blocks, address);
}

void stop_serving(int device) {
  auto& served = the<Served>();
  {
    const MutexLock lock{served.mutex};
    for (const auto& [start, block] : served.blocks) {
      if (block.device == device) served.unwaited.emplace(device, start);
    }
    std::erase_if(served.blocks, [device](const auto& entry) { return entry.second.device == device; });
    std::erase_if(served.own_streams, [device](const auto& entry) { return entry.first.first == device; });
  }
  free_unwaited(device);
  if (client() == nullptr || !client()->device_resets(device)) return;
  const MutexLock lock{served.mutex};
  served.reset_devices.insert(device);
}

CUresult on_MemAlloc(Call call, CUdeviceptr* start, std::size_t size) {
  const std::optional<Context> context = current_context();
  if (start == nullptr || size == 0 || !context) return call();
  std::string library = calling_library();
  if (serves(context) && !keeps_its_own_memory(library)) return serve(context->device, start, Bytes{size}, {});
  const CUresult result = with_room(call, context->device, Bytes{size});
  if (result == CUDA_SUCCESS) count_allocation(*context, {Address{*start}, Bytes{size}}, std::move(library));
  return result;
}

CUresult on_MemAllocPitch(Call call, CUdeviceptr* start, std::size_t* pitch, std::size_t width, std::size_t height,
                          unsigned element_size) {
  const std::optional<Context> context = current_context();
  const std::size_t padded = raw(round_up(Bytes{width}, pitch_alignment));
  std::size_t size = 0;
  const bool sound = start != nullptr && pitch != nullptr && !__builtin_mul_overflow(padded, height, &size) &&
                     size != 0 && (element_size == 4 || element_size == 8 || element_size == 16);
  if (!sound || !context) return call();
  if (serves(context)) {
    *pitch = padded;
    return serve(context->device, start, Bytes{size}, {});
  }
  const CUresult result = call();
  if (result == CUDA_SUCCESS) count_allocation(*context, {Address{*start}, Bytes{*pitch * height}}, calling_library());
  return result;
}

CUresult on_MemAllocAsync(Call call, CUdeviceptr* start, std::size_t size, CUstream stream) {
  return allocate_in_order(call, start, Bytes{size}, stream, true);
}

/// A pool that the program made may be exportable, managed or on the host.
CUresult on_MemAllocFromPoolAsync(Call call, CUdeviceptr* start, std::size_t size, CUmemoryPool pool, CUstream stream) {
  const std::optional<Context> context = current_context();
  CUmemoryPool usual = nullptr;
  if (serves(context)) PAGEWELL_DRIVER(cuDeviceGetDefaultMemPool, &usual, context->device);
  return allocate_in_order(call, start, Bytes{size}, stream, pool != nullptr && pool == usual);
}

CUresult on_MemFree(Call call, CUdeviceptr start) {
  if (const std::optional<int> device = take_served(Address{start})) {
    free_after_device(*device, Address{start});
    return CUDA_SUCCESS;
  }
  count_free(Address{start});
  return call();
}

CUresult on_MemFreeAsync(Call call, CUdeviceptr start, CUstream given) {
  CUstream stream = call.resolve(given);
  // The driver refuses to capture the free of memory that is not a graph's.
  const std::optional<int> device = is_capturing(stream) ? std::nullopt : take_served(Address{start});
  if (!device) {
    count_free(Address{start});
    return on_work(call, given);
  }
  std::optional<Order> order = order_of(*device, stream);
  if (!order) order = relay(*device, stream);
  order ? client()->free(*device, Address{start}, order) : free_after_device(*device, Address{start});
  return CUDA_SUCCESS;
}

CUresult on_MemGetInfo(Call call, std::size_t* free, std::size_t* total) {
  const CUresult result = call();
  const std::optional<Context> context = all_memory && result == CUDA_SUCCESS ? current_context() : std::nullopt;
  if (!serves(context) || load_client() == nullptr) return result;
  std::size_t whole_free = 0;
  std::size_t whole_total = 0;
  PAGEWELL_DRIVER(cuMemGetInfo, &whole_free, &whole_total);  // The program may have asked for only one of them.
  const DeviceMemory memory = client()->memory(context->device, {Bytes{whole_free}, Bytes{whole_total}});
  if (free != nullptr) *free = raw(memory.free);
  if (total != nullptr) *total = raw(memory.total);
  return result;
}

/// The driver's own peer access does not cover mapped pages.
CUresult on_CtxEnablePeerAccess(Call call, CUcontext peer) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS || !all_memory) return result;
  const std::optional<Context> owner = describe(peer);
  const std::optional<Context> user = current_context();
  if (!user || !serves(owner) || load_client() == nullptr) return result;
  return result_of(client()->grant(owner->device, user->device));
}

}  // namespace pagewell::gate
