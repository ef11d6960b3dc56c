// The heap's settings and counters. Its other methods are in the files named for them.
#include "heap/state.h"

namespace pagewell {

HeapState::HeapState(std::unique_ptr<Driver> device)
    : driver{std::move(device)},
      capabilities{driver->capabilities()},
      device_total{driver->memory().total},
      timelines{*driver, stats},
      pages{*driver, timelines, journal, stats},
      addresses{*driver, device_total, stats},
      backing{capabilities, pages, addresses, journal, stats} {}

namespace {

template <class Reset>
void for_each_gauge(Stats& stats, Reset reset) {
  for (SplitGauge* split : {&stats.owned_blocks, &stats.owned_bytes, &stats.live_blocks, &stats.live_rounded_bytes,
                            &stats.live_bytes, &stats.held_pieces, &stats.held_bytes}) {
    for (Gauge* gauge : {&split->all, &split->small, &split->large}) reset(*gauge);
  }
}

}  // namespace

Heap::Heap(std::unique_ptr<Driver> driver) : state_{std::make_unique<HeapState>(std::move(driver))} {}

Driver& Heap::driver() const { return *state_->driver; }

std::optional<Block> Heap::find(Address address) const {
  const std::scoped_lock lock{state_->mutex};
  const Span* const block = state_->owned.find(address);
  return block != nullptr ? std::optional{describe(*block)} : std::nullopt;
}

void Heap::set_limit(std::optional<Bytes> limit) {
  const std::scoped_lock lock{state_->mutex};
  state_->pages.limit = limit;
}

std::optional<Bytes> Heap::limit() const {
  const std::scoped_lock lock{state_->mutex};
  return state_->pages.limit;
}

void Heap::set_budget(Budget* budget) {
  const std::scoped_lock lock{state_->mutex};
  state_->pages.set_budget(budget);
}

void Heap::grant(int peer) {
  const std::scoped_lock lock{state_->mutex};
  ++state_->stats.driver_calls;
  state_->driver->grant(peer, state_->pages.mapped_ranges());
}

void Heap::begin_capture() {
  const std::scoped_lock lock{state_->mutex, state_->capture_gate};
  state_->timelines.begin_capture();
}

void Heap::end_capture() {
  const std::scoped_lock lock{state_->mutex, state_->capture_gate};
  state_->timelines.end_capture();
}

bool Heap::between_captures(const std::function<void()>& step) {
  const std::scoped_lock lock{state_->capture_gate};
  if (state_->timelines.capturing()) return false;
  step();
  return true;
}

std::map<RegionId, RegionStats> Heap::region_stats() const {
  const std::scoped_lock lock{state_->mutex};
  std::map<RegionId, RegionStats> regions;
  state_->for_each_arena([&](const Arena& arena) {
    if (arena.region == RegionId{}) return;
    RegionStats& region = regions[arena.region];
    region.live_bytes += arena.live;
    region.held_bytes += arena.backed;
    region.paused_bytes += arena.awaited;
  });
  return regions;
}

Stats Heap::stats() const {
  const std::scoped_lock lock{state_->mutex};
  Stats stats = state_->stats;
  stats.pinned_bytes = state_->pinned_bytes();
  return stats;
}

void Heap::reset_peaks() {
  const std::scoped_lock lock{state_->mutex};
  for_each_gauge(state_->stats, [](Gauge& gauge) { gauge.peak = gauge.current; });
}

void Heap::reset_totals() {
  const std::scoped_lock lock{state_->mutex};
  for_each_gauge(state_->stats, [](Gauge& gauge) { gauge.added = gauge.removed = 0; });
  state_->stats.retries = state_->stats.failures = 0;
}

void Heap::observe(Observer* observer) {
  const std::scoped_lock lock{state_->mutex};
  state_->journal.observe(observer);
}

void Heap::lock() { std::lock(state_->mutex, state_->capture_gate); }

void Heap::unlock() {
  state_->capture_gate.unlock();
  state_->mutex.unlock();
}

}  // namespace pagewell
