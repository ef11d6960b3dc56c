#include "region/current.h"

#include <pthread.h>

#include <utility>

#include "base/text.h"
#include "heap/registry.h"
#include "region/backup_file.h"
#include "region/regions.h"

namespace pagewell {
namespace {

std::atomic<const Region*> default_region{nullptr};
std::atomic<bool> ever_chosen{false};  // Spares programs with no regions the look at thread-local storage.
thread_local RegionChoice thread_choice;

std::vector<Heap*> open_heaps() {
  std::vector<Heap*> heaps;
  for (const Device device : open_devices()) heaps.push_back(find_heap(device));
  return heaps;
}

// Made while the library loads, when no other thread can fork.
Regions* const regions = new Regions{open_heaps};

[[maybe_unused]] const bool fork_handlers = [] {
  // Handlers prepare in the reverse of this order, and the regions' lock comes before the heaps'.
  guard_heaps_against_fork();
  const auto unlock = [] { regions->unlock(); };
  const auto lock = [] {
    regions->lock();
    BackupFile::note_fork();
  };
  return pthread_atfork(lock, unlock, unlock) == 0;
}();

}  // namespace

Regions& process_regions() { return *regions; }

void trim_process() {
  for (Heap* heap : open_heaps()) {
    heap->trim();
    heap->release_host_pages();
  }
  regions->drop_retained();
}

RegionChoice choose_region(RegionChoice choice) {
  ever_chosen.store(true, std::memory_order_relaxed);
  return std::exchange(thread_choice, choice);
}

void set_default_region(const Region* region) { default_region = region; }

const Region* current_region() {
  const Region* const fallback = default_region.load(std::memory_order_acquire);
  return ever_chosen.load(std::memory_order_relaxed) ? thread_choice.value_or(fallback) : fallback;
}

RegionId region_for_request() {
  const Region* const region = current_region();
  if (region == nullptr) return {};
  if (region->paused.load(std::memory_order_relaxed)) [[unlikely]] {
    throw Error{Code::wrong_state, "cannot allocate in region ", in_quotes(region->settings.tag),
                ", which is paused. Resume it, or allocate outside it."};
  }
  return region->id;
}

}  // namespace pagewell
