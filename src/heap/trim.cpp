// Giving memory and addresses back.
#include "heap/state.h"

namespace pagewell {

std::vector<Extent*> HeapState::unused_extents() {
  std::vector<Extent*> unused;
  for_each_arena([&](Arena& arena) {
    for (Extent& extent : arena.extents()) {
      if (extent.empty() && !arena.pinned) unused.push_back(&extent);
    }
  });
  return unused;
}

void HeapState::remove_extent(Extent& extent) {
  if (extent.arena->source != nullptr) {
    return_segment(extent);
    return;
  }
  // Pages that now serve elsewhere may still be mapped here.
  std::vector<Site> stale;
  for_each_mapped_site(extent, [&](Site site) { stale.push_back(site); });
  pages.unmap(std::move(stale));
  addresses.remove_extent(extent);
}

void Heap::trim() {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  if (heap.timelines.capturing()) return;
  heap.collect_deferred(true);
  const std::vector<Extent*> unused = heap.unused_extents();
  if (heap.stats.idle_bytes > 0_B || !unused.empty()) {
    // The whole device, as cudaFree waits for it: programs lean on that in place of `record_stream`.
    heap.timelines.wait_for_device();
    heap.pages.release_idle();
    for (Extent* extent : unused) heap.remove_extent(*extent);
  }
  heap.pages.forget_peaks();

  heap.latest_lane = nullptr;
  std::erase_if(heap.lanes, [](const auto& entry) { return entry.second.unused(); });
  std::erase_if(heap.pools, [&](const auto& entry) {
    bool used = entry.second.references > 0;
    heap.for_each_arena_of(entry.first, [&](const Arena& /*arena*/) { used = true; });
    return !used;
  });
}

bool Heap::spare_idle() {
  HeapState& heap = *state_;
  const std::scoped_lock lock{heap.mutex};
  if (heap.timelines.capturing()) return false;
  Timeline& device = heap.timelines.whole_device();
  if (heap.offer == 0) {
    heap.collect_deferred(false);
    if (heap.stats.idle_bytes == 0_B) return true;
    const Epoch now = device.now();
    device.end(now);
    heap.offer = now;
    heap.pages.for_each_idle(Tier::device, [](Page& page) { page.offered = true; });
  }
  device.poll();
  if (!device.finished(heap.offer)) return false;
  heap.offer = 0;
  heap.pages.release_offered();
  return true;
}

Heap::~Heap() {
  HeapState& heap = *state_;
  heap.mutex.catch_up();
  heap.journal.observe(nullptr);
  heap.backing.listen(nullptr);
  attempt([&] { heap.timelines.wait_for_peers(); });
  if (!attempt([&] { heap.timelines.wait_for_device(); })) return;  // Leaking beats unmapping under a kernel.
  heap.for_each_arena([&](Arena& arena) {
    heap.backing.unpin(arena);
    for (Extent& extent : arena.extents()) {
      while (!extent.empty()) {
        heap.complete_free(extent.first->state == Span::State::hole ? *extent.first->after : *extent.first);
      }
    }
  });
  for (const Tier tier : {Tier::device, Tier::host}) attempt([&] { heap.pages.release_idle(tier); });
  for (Extent* extent : heap.unused_extents()) attempt([&] { heap.remove_extent(*extent); });
}

}  // namespace pagewell
