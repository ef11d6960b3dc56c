#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/host_memory.h"
#include "base/threads.h"
#include "driver/cuda/api.h"
#include "driver/cuda/copier.h"
#include "driver/cuda/gate_view.h"
#include "driver/cuda/page_kinds.h"
#include "driver/cuda/peer_memory.h"
#include "driver/cuda/sharer.h"
#include "driver/drivers.h"

namespace pagewell {
namespace {

using cuda::check;
using cuda::Scope;

CUevent native(Event event) { return static_cast<CUevent>(to_pointer(Address{raw(event)})); }
CUstream native(Stream stream) { return static_cast<CUstream>(to_pointer(Address{raw(stream)})); }

CUmemLocation location_of(int index) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = index;
  return location;
}

CUmemAccessDesc access_for(int index) {
  return {.location = location_of(index), .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

/// As NVML and `nvidia-smi -L` write it.
std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  check(cuda::api().cuDeviceGetUuid(&uuid, device), "identify the device");
  std::ostringstream text{"GPU", std::ios::ate};
  for (int index = 0; const char byte : uuid.bytes) {
    if (index == 0 || (index >= 4 && index <= 10 && index % 2 == 0)) text << '-';
    text << std::hex << std::setfill('0') << std::setw(2) << +static_cast<unsigned char>(byte);
    ++index;
  }
  return text.str();
}

/// The default stream counts as capturing while any stream that it would wait for is.
bool is_capturing(const Scope& cu, Stream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = cu->cuStreamIsCapturing(native(stream), &status);
  if (result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) check(result, "inspect a stream");
  return result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

/// An event on a capturing stream would become part of the graph, and a query would break the capture.
void refuse_capture(const Scope& cu, Stream stream) {
  if (is_capturing(cu, stream)) {
    throw Error{Code::wrong_state, "a stream is capturing a graph. Try again after the capture"};
  }
}

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int index) : index_{index}, access_{access_for(index)} {
    const cuda::Api& cu = cuda::api();
    int count = 0;
    check(cu.cuDeviceGetCount(&count), "count devices");
    if (index < 0 || index >= count) {
      throw Error{Code::unavailable, "there is no device ", name(), ": ", count, " visible. See CUDA_VISIBLE_DEVICES."};
    }
    CUdevice device{};
    check(cu.cuDeviceGet(&device, index), "find the device");
    int supported = 0;
    cu.cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
    if (supported == 0) {
      throw Error{Code::unavailable, name(), " has no virtual memory management. Run it without pagewell."};
    }
    check(cu.cuDevicePrimaryCtxRetain(&context_, device), "create the device's context");
    (void)std::atexit(stop_threads);  // Newest first: it precedes any handler that came with the context.

    uuid_ = uuid_of(device);
    copier_ = cuda::make_copier(context_, device);

    const Scope in_context{context_};
    properties_ = cuda::device_page_properties(in_context, index);
    host_properties_ = cuda::host_page_properties(in_context, index);
    capabilities_.host_pages = cuda::can_create(in_context, host_properties_);
    capabilities_.record_all_waits = in_context->cuCtxRecordEvent == nullptr;

    std::size_t granularity = 0;
    check(cu.cuMemGetAllocationGranularity(&granularity, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
          "report its page size");
    capabilities_.small_page = std::max(capabilities_.small_page, Bytes{granularity});
    capabilities_.large_page = std::max(capabilities_.large_page, Bytes{granularity});
    sharer_ = std::make_unique<cuda::CudaSharer>(context_, properties_, capabilities_.small_page);
    if (cu.gate != nullptr) gate_.emplace(index);
  }

  [[nodiscard]] std::string name() const override { return concat("cuda:", index_); }
  [[nodiscard]] std::string uuid() const override { return uuid_; }
  [[nodiscard]] Capabilities capabilities() const override { return capabilities_; }

  DeviceMemory memory() override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(Scope(context_)->cuMemGetInfo(&free, &total), "report free memory");
    return {.free = Bytes{free}, .total = Bytes{total}};
  }

  Copier& copier() override { return *copier_; }
  Sharer& sharer() override { return *sharer_; }
  Watch* watch() override { return gate_ ? &*gate_ : nullptr; }
  Guard& guard() override { return gate_ ? *gate_ : Driver::guard(); }

  Door* safe_point() override {
    return gate_ && !gate_->has_unseen_work() && !cuda::may_be_pinned_by_others() ? gate_->door() : nullptr;
  }

  UseTable* uses() override {
    const gate::Gate* const gate = cuda::gate_in_use();
    return gate != nullptr ? gate->uses() : nullptr;
  }

  Address reserve(Bytes size) override {
    CUdeviceptr start = 0;
    check(Scope(context_)->cuMemAddressReserve(&start, raw(size), raw(capabilities_.large_page), 0, 0),
          "reserve addresses");
    return Address{start};
  }

  void unreserve(Range reservation) override {
    check(Scope(context_)->cuMemAddressFree(raw(reservation.start), raw(reservation.size)), "free addresses");
  }

  PageHandle create(Bytes size) override {
    CUmemGenericAllocationHandle page = 0;
    check(Scope(context_)->cuMemCreate(&page, raw(size), &properties_, 0), "create a page");
    return PageHandle{page};
  }

  PageHandle create_on_host(Bytes size) override {
    require_host_memory(size, "a page");
    CUmemGenericAllocationHandle page = 0;
    check(Scope(context_)->cuMemCreate(&page, raw(size), &host_properties_, 0), "create a page in host memory");
    return PageHandle{page};
  }

  void release(PageHandle page) override {
    sharer_->forget(page);
    check(Scope(context_)->cuMemRelease(raw(page)), "release a page");
  }

  void map(Address start, Bytes page_size, std::span<const PageHandle> pages) override {
    const Scope cu{context_};
    const std::scoped_lock lock{access_mutex_};
    Bytes mapped{};
    try {
      for (const PageHandle page : pages) {
        check(cu->cuMemMap(raw(start + mapped), raw(page_size), 0, raw(page), 0), "map a page");
        mapped += page_size;
      }
      check(cu->cuMemSetAccess(raw(start), raw(mapped), access_.data(), access_.size()), "make pages accessible");
    } catch (const Error&) {
      if (mapped != 0_B) cu->cuMemUnmap(raw(start), raw(mapped));
      throw;
    }
  }

  void unmap(Range range) override {
    check(Scope(context_)->cuMemUnmap(raw(range.start), raw(range.size)), "unmap pages");
  }

  void grant(int peer, std::span<const Range> mapped) override {
    const Scope cu{context_};
    const std::scoped_lock lock{access_mutex_};
    if (std::ranges::any_of(access_, [peer](const auto& granted) { return granted.location.id == peer; })) return;
    const CUmemAccessDesc access = access_for(peer);
    for (const Range range : mapped) {
      check(cu->cuMemSetAccess(raw(range.start), raw(range.size), &access, 1), "give a peer access");
    }
    sharer_->grant(peer);
    access_.push_back(access);
  }

  Event create_event() override {
    CUevent event = nullptr;
    check(Scope(context_)->cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    return Event{raw(to_address(event))};
  }

  void destroy_event(Event event) override {
    check(Scope(context_)->cuEventDestroy(native(event)), "destroy an event");
  }

  void record(Event event, Stream stream) override {
    const Scope cu{context_};
    refuse_capture(cu, stream);
    check(cu->cuEventRecord(native(event), native(stream)), "record an event");
  }

  void record_all(Event event) override {
    const Scope cu{context_};
    check(cu->cuCtxRecordEvent != nullptr ? cu->cuCtxRecordEvent(context_, native(event)) : cu->cuCtxSynchronize(),
          "follow the device's work");
  }

  bool finished(Event event) override {
    const CUresult result = Scope(context_)->cuEventQuery(native(event));
    if (result != CUDA_ERROR_NOT_READY) check(result, "query an event");
    return result == CUDA_SUCCESS;
  }

  void wait_on_host(Event event) override {
    check(Scope(context_)->cuEventSynchronize(native(event)), "finish queued work");
  }

  bool capturing(Stream stream) override { return is_capturing(Scope{context_}, stream); }

  bool idle(Stream stream) override {
    const Scope cu{context_};
    refuse_capture(cu, stream);
    const CUresult result = cu->cuStreamQuery(native(stream));
    if (result != CUDA_ERROR_NOT_READY) check(result, "query a stream");
    return result == CUDA_SUCCESS;
  }

  StreamIdentity identify(Stream stream) override {
    const Scope cu{context_};
    refuse_capture(cu, stream);
    unsigned long long serial = 0;
    unsigned flags = 0;
    check(cu->cuStreamGetId(native(stream), &serial), "identify a stream");
    check(cu->cuStreamGetFlags(native(stream), &flags), "identify a stream");
    return {.serial = serial, .blocking = (flags & CU_STREAM_NON_BLOCKING) == 0};
  }

 private:
  int index_;
  std::string uuid_;
  CUcontext context_ = nullptr;
  CUmemAllocationProp properties_{};
  CUmemAllocationProp host_properties_{};
  Capabilities capabilities_ = cuda_capabilities;
  std::unique_ptr<Copier> copier_;
  std::unique_ptr<cuda::CudaSharer> sharer_;
  std::optional<cuda::GateView> gate_;
  std::mutex access_mutex_;
  std::vector<CUmemAccessDesc> access_;
};

}  // namespace

std::unique_ptr<Driver> open_cuda_driver(int index) { return std::make_unique<CudaDriver>(index); }

void close_cuda_device(int index) {
  CUdevice device{};
  CUcontext context = nullptr;
  check(cuda::api().cuDeviceGet(&device, index), "find the device");
  check(cuda::api().cuDevicePrimaryCtxRetain(&context, device), "find the device's context");
  cuda::retire(context);
}

std::string cuda_uuid(int index) {
  CUdevice device{};
  check(cuda::api().cuDeviceGet(&device, index), "find a device");
  return uuid_of(device);
}

std::optional<int> find_cuda_device(const std::string& uuid) {
  int count = 0;
  check(cuda::api().cuDeviceGetCount(&count), "count devices");
  for (int index = 0; index < count; ++index) {
    if (cuda_uuid(index) == uuid) return index;
  }
  return std::nullopt;
}

}  // namespace pagewell
