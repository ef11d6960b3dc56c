#include "turns/safe_point.h"

namespace pagewell::turns {

using namespace std::chrono_literals;

void SafePoint::add(Heap& heap, Door& gate) {
  heaps_.push_back(&heap);
  gate_ = &gate;
  marked_ = false;
}

bool SafePoint::devices_finished() {
  if (!std::exchange(marked_, true)) {
    unfinished_ = heaps_;
    for (const Heap* heap : heaps_) heap->pager().forget_mark();
  }
  std::erase_if(unfinished_, [](const Heap* heap) { return heap->pager().device_finished(); });
  return unfinished_.empty();
}

bool SafePoint::approach() {
  const auto capturing = [this] { return std::ranges::any_of(heaps_, &Heap::capturing); };
  if (gate_ == nullptr) return true;  // It has only a context, and nothing to move.
  if (heaps_.front()->driver().watch()->has_unseen_work()) {
    throw Error{Code::unavailable, "it has made a CUDA context of its own, whose work pagewell cannot wait for"};
  }
  if (!shut_) {
    if (capturing() || !gate_->shut()) return false;
    shut_ = true;
    marked_ = false;
  }
  if (Clock::now() < step_end_) return false;
  gate_->admit(0);
  if (!gate_->quiet()) return false;
  if (capturing()) leave();
  if (!shut_ || !devices_finished()) return false;
  // Only now, since a call of the heap's may be waiting for the device.
  for (const Heap* heap : heaps_) heap->pager().barrier().shut();
  return std::ranges::all_of(heaps_, [](const Heap* heap) { return heap->pager().barrier().quiet(); });
}

void SafePoint::step(int calls) {
  if (gate_ == nullptr) return;
  open_heaps();
  marked_ = false;
  gate_->admit(calls);
  step_end_ = Clock::now() + 1ms + calls * 10us;
}

void SafePoint::open_heaps() noexcept {
  for (const Heap* heap : heaps_) {
    heap->pager().forget_contents();
    heap->pager().barrier().open();
  }
}

void SafePoint::leave() noexcept {
  if (!std::exchange(shut_, false)) return;
  marked_ = false;
  open_heaps();
  gate_->open();
}

void SafePoint::abandon() noexcept {
  for (const Heap* heap : heaps_) heap->pager().barrier().abandon();
  if (gate_ != nullptr) gate_->abandon();
}

bool SafePoint::wanted() const {
  const auto waits = [](const Heap* heap) { return heap->pager().barrier().wanted(); };
  return gate_ != nullptr && (gate_->wanted() || std::ranges::any_of(heaps_, waits));
}

bool SafePoint::called() {
  bool any = gate_ != nullptr && (gate_->take_used() || !gate_->quiet());
  for (const Heap* heap : heaps_) any = heap->pager().barrier().take_used() || any;
  if (any && !shut_) marked_ = false;
  return any || wanted();
}

bool SafePoint::devices_busy() {
  const bool marked = marked_;
  return !devices_finished() && marked;
}

}  // namespace pagewell::turns
