#include "driver/cuda/copier.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "driver/cuda/fingerprint_kernel.h"
#include "driver/cuda/packer.h"

namespace pagewell::cuda {
namespace {

constexpr Bytes piece_size = 1_MiB;

class CudaCopier final : public Copier {
 public:
  CudaCopier(CUcontext context, CUdevice device, bool host_memory_migrates)
      : context_{context}, migrates_{host_memory_migrates}, packer_{device} {}

  ~CudaCopier() override {
    attempt([this] {
      for (CUstream made : {stream_, side_}) {
        if (made != nullptr) Scope(context_)->cuStreamDestroy(made);
      }
      if (module_ != nullptr) Scope(context_)->cuModuleUnload(module_);
      if (shared_ != nullptr) Scope(context_)->cuMemFreeHost(shared_);
      packer_.unload(Scope{context_});
    });
  }

  void prepare() override {
    const Scope cu{context_};
    stream(cu);
    made(cu, side_);
    kernel(cu);
    packer_.load(cu);
    const std::scoped_lock lock{shared_mutex_};
    make_room_for(cu, prepared_to_sum / piece_size);
  }

  void pin(Range host) override {
    check(Scope(context_)->cuMemHostRegister(to_pointer(host.start), raw(host.size),
                                             CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "pin host memory");
  }
  void unpin(Range host) override {
    check(Scope(context_)->cuMemHostUnregister(to_pointer(host.start)), "unpin host memory");
  }

  [[nodiscard]] bool host_memory_migrates() const override { return migrates_; }
  Address allocate_pinned(Bytes size) override {
    void* start = nullptr;
    check(Scope(context_)->cuMemHostAlloc(&start, raw(size), CU_MEMHOSTALLOC_PORTABLE), "allocate pinned host memory");
    return to_address(start);
  }
  void free_pinned(Address start) override {
    check(Scope(context_)->cuMemFreeHost(to_pointer(start)), "free pinned host memory");
  }

  void copy_to_host(Address host, Range device) override {
    const Scope cu{context_};
    check(cu->cuMemcpyDtoHAsync(to_pointer(host), raw(device.start), raw(device.size), stream(cu)), "copy to the host");
  }
  void copy_from_host(Range device, Address host) override {
    const Scope cu{context_};
    check(cu->cuMemcpyHtoDAsync(raw(device.start), to_pointer(host), raw(device.size), stream(cu)),
          "copy from the host");
  }
  /// It only saves time and memory, so a failure leaves the pages as they are.
  std::vector<Packing> plan_packing(std::span<const Range> pages) override {
    std::vector<Packing> packings(pages.size());
    const Scope cu{context_};
    attempt([&] { packings = packer_.plan(cu, stream(cu), pages); });
    return packings;
  }

  void pack_to_host(Address host, Range page, const Packing& packing) override {
    if (packing.parts.empty()) return copy_to_host(host, page);
    const Scope cu{context_};
    packer_.pack(cu, stream(cu), host, page, packing);
  }

  void unpack_from_host(Range page, Address host, const Packing& packing) override {
    if (packing.parts.empty()) return copy_from_host(page, host);
    const Scope cu{context_};
    packer_.start_unpacking(cu, stream(cu), page, host, packing);
    if (packer_.has_batch()) packer_.queue_unpacking(cu, stream(cu), made(cu, side_));
  }

  void unpack_on_host(Range copy, const Packing& packing) override { Packer::unpack_on_host(copy, packing); }

  void copy_page(Address to, Range from, bool to_host) override {
    const Scope cu{context_};
    CUstream queue = to_host ? made(cu, side_) : stream(cu);
    check(cu->cuMemcpyDtoDAsync(raw(to), raw(from.start), raw(from.size), queue), "copy a page");
  }

  void zero(Range device) override {
    const Scope cu{context_};
    check(cu->cuMemsetD8Async(raw(device.start), 0, raw(device.size), stream(cu)), "zero memory");
  }
  void finish() override {
    const Scope cu{context_};
    const bool unpacking = attempt([&] { packer_.queue_unpacking(cu, stream(cu), made(cu, side_)); });
    const CUresult beside = cu->cuStreamSynchronize(made(cu, side_));
    check(cu->cuStreamSynchronize(stream(cu)), "finish copying");
    check(beside, "finish copying");
    if (!unpacking) throw Error{Code::driver, "CUDA could not unpack a page"};
  }

  std::vector<Fingerprint> fingerprint(std::span<const Range> ranges, std::uint64_t seed) override {
    std::vector<Piece> pieces;
    for (const Range range : ranges) {
      for (Bytes at{}; at < range.size; at += piece_size) {
        pieces.push_back({.address = raw(range.start + at),
                          .words = raw(std::min(piece_size, range.size - at)) / Fingerprint::word_size,
                          .seed = seed + raw(at) / Fingerprint::word_size * Fingerprint::word_step,
                          .unused = 0,
                          .sum = {}});
      }
    }
    if (!pieces.empty()) sum_on_device(pieces);
    std::vector<Fingerprint> sums(ranges.size());
    auto piece = pieces.begin();
    for (std::size_t index = 0; index < ranges.size(); ++index) {
      for (Bytes at{}; at < ranges[index].size; at += piece_size) sums[index] += (piece++)->sum;
    }
    return sums;
  }

 private:
  void make_room_for(const Scope& cu, std::size_t pieces) {
    if (pieces <= shared_count_) return;
    shared_count_ = 0;
    if (shared_ != nullptr) cu->cuMemFreeHost(std::exchange(shared_, nullptr));
    check(cu->cuMemHostAlloc(&shared_, pieces * sizeof(Piece), CU_MEMHOSTALLOC_DEVICEMAP), "pin host memory");
    shared_count_ = pieces;
  }

  void sum_on_device(std::vector<Piece>& pieces) {
    const Scope cu{context_};
    const std::scoped_lock lock{shared_mutex_};
    make_room_for(cu, pieces.size());
    finish();
    std::ranges::copy(pieces, static_cast<Piece*>(shared_));
    std::array<void*, 1> arguments{static_cast<void*>(&shared_)};
    check(cu->cuLaunchKernel(kernel(cu), static_cast<unsigned>(pieces.size()), 1, 1, fingerprint_threads, 1, 1, 0,
                             stream(cu), arguments.data(), nullptr),
          "start the fingerprint kernel");
    finish();
    std::copy_n(static_cast<const Piece*>(shared_), pieces.size(), pieces.begin());
  }

  CUstream made(const Scope& cu, CUstream& stream) {
    const std::scoped_lock lock{mutex_};
    if (stream == nullptr) check(cu->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    return stream;
  }

  CUstream stream(const Scope& cu) { return made(cu, stream_); }

  CUfunction kernel(const Scope& cu) {
    const std::scoped_lock lock{mutex_};
    if (module_ == nullptr) {
      check(cu->cuModuleLoadData(&module_, fingerprint_kernel().c_str()), "load the fingerprint kernel");
    }
    CUfunction function = nullptr;
    check(cu->cuModuleGetFunction(&function, module_, "fingerprint"), "find the fingerprint kernel");
    return function;
  }

  CUcontext context_;
  bool migrates_;
  Packer packer_;
  std::mutex mutex_;
  CUstream stream_ = nullptr;
  CUstream side_ = nullptr;  // For what runs beside the queue: unpacking, and copies to host pages.
  CUmodule module_ = nullptr;
  std::mutex shared_mutex_;
  void* shared_ = nullptr;  // The pieces, 48 KiB for each GiB. They are kept, since pinning takes milliseconds.
  std::size_t shared_count_ = 0;
};

}  // namespace

std::unique_ptr<Copier> make_copier(CUcontext context, CUdevice device) {
  int coherent = 0;
  api().cuDeviceGetAttribute(&coherent, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, device);
  return std::make_unique<CudaCopier>(context, device, coherent != 0);
}

}  // namespace pagewell::cuda
