// The way of every call that queues work: through the safe point, and past the watch for paused addresses.
#pragma once

#include <cstring>
#include <type_traits>
#include <vector>

#include "base/barrier.h"
#include "base/finally.h"
#include "gate/next.h"
#include "gate/room.h"
#include "gate/streams.h"

namespace pagewell::gate {

/// Smaller numbers are sizes and strides, and larger ones are floating point or packed.
inline constexpr std::array possible_addresses{
    Range{.start = Address{raw(4_GiB)}, .size = Bytes{std::uint64_t{1} << 56U}}};

/// Collects what a call names. Any word may be an address, and the watch keeps those that are paused.
class Named {
 public:
  /// Keeps only the words in `filter`, which is sorted.
  explicit Named(std::span<const Range> filter) : filter_{filter} {}
  /// Notes each possible address in `uses`, and keeps none.
  explicit Named(UseTable& uses) : filter_{possible_addresses}, uses_{&uses} {}

  void add(std::uint64_t word) {
    if (!filter_.empty() && word >= raw(filter_.front().start) && word < raw(filter_.back().end())) search(word);
  }
  /// Each aligned word.
  void add_words(std::span<const std::byte> bytes) {
    for (std::uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
      std::memcpy(&word, bytes.data(), sizeof word);
      add(word);
    }
  }

  /// For a kernel's dynamic shared memory. Reductions take less.
  void add_shared_memory(Bytes size) {
    if (uses_ != nullptr && size >= 32_KiB) uses_->note_tiled();
  }

  /// Quicker than adding each, where few are paused.
  void add_sorted(std::span<const Address> words);

  template <class... Arguments>
  void add_arguments(const Arguments&... arguments) {
    (add_argument(arguments), ...);
  }
  void add_arguments(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations, unsigned flags);

  [[nodiscard]] std::vector<Address> take() { return std::move(found_); }
  /// Whether `uses` watches any of them.
  [[nodiscard]] bool any_watched() const { return any_watched_; }

 private:
  template <class Argument>
  void add_argument(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, CUdeviceptr>) {
      add(argument);
    } else if constexpr (std::is_same_v<Argument, void*>) {
      add(raw(to_address(argument)));
    } else if constexpr (requires { argument->srcDevice + argument->dstDevice; }) {
      if (argument != nullptr) add_ends(*argument);
    } else if constexpr (requires { argument->dst + argument->elementSize; }) {
      if (argument != nullptr) add(argument->dst);
    } else if constexpr (requires { argument->memcpy.copyParams.srcDevice + argument->memset.dst; }) {
      if (argument != nullptr && argument->type == CU_GRAPH_NODE_TYPE_MEMCPY) add_ends(argument->memcpy.copyParams);
      if (argument != nullptr && argument->type == CU_GRAPH_NODE_TYPE_MEMSET) add(argument->memset.dst);
    }
  }

  /// Programs often leave the fields that do not apply uninitialised.
  template <class Copy>
  void add_ends(const Copy& copy) {
    const auto on_device = [](CUmemorytype type) {
      return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
    };
    if (on_device(copy.srcMemoryType)) add(copy.srcDevice);
    if (on_device(copy.dstMemoryType)) add(copy.dstDevice);
  }

  void search(std::uint64_t word);
  void keep(Address address);

  std::span<const Range> filter_;
  UseTable* uses_ = nullptr;
  std::vector<Address> found_;
  bool any_watched_ = false;
};

/// Tells a `Named` what one call names. It runs only while something is paused, or uses are noted.
class Naming {
 public:
  template <class Function>
  Naming(const Function& function)  // NOLINT(google-explicit-constructor): it stands for its argument.
      : function_{&function},
        run_{[](const void* stored, Named& named) { (*static_cast<const Function*>(stored))(named); }} {}

  void operator()(Named& named) const { run_(function_, named); }

 private:
  const void* function_;
  void (*run_)(const void*, Named&);
};

/// The default stream, if they name none.
template <class... Arguments>
CUstream stream_among(const Arguments&... arguments) {
  CUstream stream = nullptr;
  const auto take = [&]<class Argument>(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, CUstream>) stream = argument;
  };
  (take(arguments), ...);
  return stream;
}

/// All that a launch looks at, side by side. Between two launches the program's own code displaces it from the caches.
struct Traffic {
  Barrier door;
  std::atomic<bool> forked_after_start{false};
  std::atomic<bool> watching{false};  // Some addresses are paused.
  std::atomic<UseTable*> uses{nullptr};
  std::atomic<std::uint64_t> kernels{0};
  std::atomic<bool> counts_kernels{false};
};
inline constinit Traffic traffic;
inline constinit thread_local bool inside_the_driver = false;

/// Whether calls go straight to the driver: inside another call, as when an interposer behind the gate calls it again,
/// and in a child forked after CUDA started, where the driver refuses them all and the gate's locks may be stuck.
inline bool is_bypassed() { return inside_the_driver || traffic.forked_after_start.load(std::memory_order_relaxed); }

[[gnu::always_inline]] inline CUresult into_the_driver(Call call) {
  inside_the_driver = true;
  const Finally back{[] { inside_the_driver = false; }};
  return call();
}

/// `queue_work` where there is more to do than to pass the door. `stream` is resolved.
[[gnu::noinline]] CUresult queue_work_with_care(Call call, CUstream stream, Naming naming);

/// Passes the call on, once the gate is open and what it names is in memory. `stream` is as the program gave it.
[[gnu::always_inline]] inline CUresult queue_work(Call call, CUstream stream, Naming naming) {
  stream = call.resolve(stream);
  if (traffic.uses.load(std::memory_order_relaxed) == nullptr) [[likely]] {
    // A pause sets the watch and then waits for the passes, so it either is seen here or sees this work.
    const Barrier::Pass inside{traffic.door};
    if (!traffic.watching && (stream == nullptr || note_work(stream))) [[likely]] {
      const CUresult result = into_the_driver(call);
      if (result != CUDA_ERROR_OUT_OF_MEMORY || !waits_for_room()) [[likely]] {
        return result;
      }
    }
  }
  return queue_work_with_care(call, stream, naming);
}

/// The same for a call that queues nothing, but that the driver refuses or answers wrongly for unmapped addresses.
CUresult use_memory(Call call, Naming naming);

bool watch(int device, std::span<const Range> ranges);
UseTable* start_noting_uses();
bool notes_uses();

}  // namespace pagewell::gate
