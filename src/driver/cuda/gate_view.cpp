#include "driver/cuda/gate_view.h"

#include <new>

#include "base/finally.h"
#include "driver/cuda/api.h"
#include "driver/drivers.h"

namespace pagewell {
namespace cuda {
namespace {

/// What a visitor gathers for the heap. No exception may pass through the gate.
template <class Items>
struct Gathering {
  Items items;
  bool whole = true;

  template <class... Parts>
  static void add(void* state, const Parts&... parts) {
    auto& self = *static_cast<Gathering*>(state);
    self.whole = attempt([&] { self.items.insert(self.items.end(), {parts...}); }) && self.whole;
  }

  Items take() {
    if (!whole) throw std::bad_alloc{};
    return std::move(items);
  }
};

}  // namespace

GateView::GateView(int device)
    : device_{device}, captures_{api().gate->captures}, has_context_events_{api().cuCtxRecordEvent != nullptr} {}

bool GateView::follow(Stream stream) {
  const gate::Gate* const gate = gate_in_use();
  return gate != nullptr && gate->follow(device_, gate::StreamHandle{raw(stream)});
}

std::vector<Watch::UsedStream> GateView::used_streams() {
  using Streams = Gathering<std::vector<UsedStream>>;
  Streams found;
  const auto visit = [](void* state, gate::StreamHandle stream, bool blocking) {
    Streams::add(state, UsedStream{.handle = Stream{raw(stream)}, .blocking = blocking});
  };
  if (const gate::Gate* const gate = gate_in_use()) gate->list_streams(device_, visit, &found);
  return found.take();
}

/// An older driver could follow that work only by waiting for it.
std::uint64_t GateView::unlisted_work() {
  const gate::Gate* const gate = gate_in_use();
  return gate != nullptr && has_context_events_ ? gate->unlisted_work() : 0;
}

bool GateView::while_quiet(const std::function<void()>& step) {
  constexpr std::chrono::microseconds a_few_launches{50};
  const gate::Gate* const gate = gate_in_use();
  if (gate == nullptr || !gate->door()->close(a_few_launches)) return false;
  const Finally reopen{[gate] { gate->door()->open(); }};
  step();
  return true;
}

Door* GateView::door() {
  const gate::Gate* const gate = gate_in_use();
  return gate != nullptr && has_context_events_ ? gate->door() : nullptr;
}

bool GateView::has_unseen_work() {
  const gate::Gate* const gate = gate_in_use();
  return gate != nullptr && gate->has_own_contexts();
}

bool GateView::hold_captures() noexcept {
  const gate::Gate* const gate = gate_in_use();
  return gate == nullptr || gate->hold_captures(device_);
}

void GateView::release_captures() noexcept {
  if (const gate::Gate* const gate = gate_in_use()) gate->release_captures(device_);
}

std::map<std::string, Bytes> GateView::libraries() {
  using Libraries = Gathering<std::map<std::string, Bytes>>;
  Libraries found;
  const auto visit = [](void* state, const char* name, Bytes size) { Libraries::add(state, name, size); };
  if (const gate::Gate* const gate = gate_in_use()) gate->list_libraries(device_, visit, &found);
  return found.take();
}

void GateView::watch(std::span<const Range> ranges) {
  const gate::Gate* const gate = gate_in_use();
  if (gate != nullptr && !gate->watch(device_, ranges)) throw std::bad_alloc{};
}

void GateView::await_calls() {
  if (const gate::Gate* const gate = gate_in_use()) gate->await_calls();
}

}  // namespace cuda

PastTheHeap::PastTheHeap() {
  if (const gate::Gate* const gate = cuda::gate_in_use()) before_ = gate->pass_through(true);
}

PastTheHeap::~PastTheHeap() {
  if (const gate::Gate* const gate = cuda::gate_in_use()) gate->pass_through(before_);
}

}  // namespace pagewell
