#include "gate/usage.h"

#include <map>
#include <memory>

#include "gate/callers.h"
#include "gate/hooks.h"
#include "gate/room.h"

namespace pagewell::gate {
namespace {

using Totals = std::map<std::pair<int, std::string>, Bytes>;

/// Counts for as long as it lives.
class Share {
 public:
  Share(Totals& totals, int device, std::string library, Bytes size)
      : total_{&totals[{device, std::move(library)}]}, size_{size} {
    *total_ += size_;
  }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { *total_ -= size_; }

 private:
  Bytes* total_;
  Bytes size_;
};

struct Usage {
  struct Placed {
    std::shared_ptr<Share> share;
    CUcontext context = nullptr;  // Null for a mapping, which outlasts contexts.
  };

  Mutex mutex;
  Totals totals PAGEWELL_GUARDED_BY(mutex);
  // Physical memory lasts until its last handle is released and its last mapping is gone.
  std::map<Address, Placed> placed PAGEWELL_GUARDED_BY(mutex);
  std::multimap<CUmemGenericAllocationHandle, std::shared_ptr<Share>> handles PAGEWELL_GUARDED_BY(mutex);
};

}  // namespace

void count_allocation(const Context& context, Range range, std::string library) {
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  usage.placed[range.start] = {
      .share = std::make_shared<Share>(usage.totals, context.device, std::move(library), range.size),
      .context = context.handle};
}

void count_free(Address start) {
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  const auto found = usage.placed.find(start);
  if (found != usage.placed.end() && found->second.context != nullptr) usage.placed.erase(found);
}

void count_reference(CUmemGenericAllocationHandle handle) {
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  if (const auto found = usage.handles.find(handle); found != usage.handles.end()) usage.handles.insert(*found);
}

void forget_usage(CUcontext context) {
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  std::erase_if(usage.placed, [&](const auto& entry) { return entry.second.context == context; });
}

void list_libraries(int device, void (*visit)(void* state, const char* name, Bytes size), void* state) {
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  for (const auto& [key, size] : usage.totals) {
    if (key.first == device && size != 0_B) visit(state, key.second.c_str(), size);
  }
}

CUresult on_MemCreate(Call call, const CUmemGenericAllocationHandle* handle, std::size_t size,
                      const CUmemAllocationProp* properties) {
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return call();
  const CUresult result = with_room(call, properties->location.id, Bytes{size});
  if (result != CUDA_SUCCESS) return result;
  std::string library = calling_library();
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  usage.handles.emplace(
      *handle, std::make_shared<Share>(usage.totals, properties->location.id, std::move(library), Bytes{size}));
  return result;
}

CUresult on_MemRelease(Call call, CUmemGenericAllocationHandle handle) {
  {
    auto& usage = the<Usage>();
    const MutexLock lock{usage.mutex};
    if (const auto found = usage.handles.find(handle); found != usage.handles.end()) usage.handles.erase(found);
  }
  return call();
}

CUresult on_MemMap(Call call, CUdeviceptr start, std::size_t /*size*/, std::size_t /*offset*/,
                   CUmemGenericAllocationHandle handle) {
  const CUresult result = call();
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  const auto found = usage.handles.find(handle);
  if (result == CUDA_SUCCESS && found != usage.handles.end()) {
    usage.placed[Address{start}] = {.share = found->second, .context = nullptr};
  }
  return result;
}

CUresult on_MemUnmap(Call call, CUdeviceptr start, std::size_t size) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS) return result;
  auto& usage = the<Usage>();
  const MutexLock lock{usage.mutex};
  usage.placed.erase(usage.placed.lower_bound(Address{start}), usage.placed.lower_bound(Address{start + size}));
  return result;
}

}  // namespace pagewell::gate
