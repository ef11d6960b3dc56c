// Running past the device's memory. A block that fits nowhere goes to a lane of its own, whose slots get device pages
// while there are any and host pages after that. Other lanes never see a host page, so they are as fast as without.
#include "base/finally.h"
#include "heap/state.h"

namespace pagewell {

void Heap::set_spill_limit(Bytes limit, void (*notify)(const Driver&)) {
  const std::scoped_lock lock{state_->mutex};
  if (limit != 0_B && !state_->capabilities.host_pages) {
    throw Error{Code::unavailable, state_->driver->name(), " cannot use host memory as its own. Run without spill."};
  }
  state_->pages.host_limit = limit;
  state_->notify_of_spill = notify;
  state_->largest_block = state_->device_total + limit;
}

bool Heap::stock_host_page(Bytes wanted) {
  HeapState& heap = *state_;
  const Bytes page = heap.capabilities.large_page;
  std::unique_lock lock{heap.mutex};
  const auto enough = [&] { return heap.stats.host_held_bytes + page > std::min(wanted, heap.pages.host_limit); };
  if (enough()) return false;
  lock.unlock();
  const PageHandle handle = heap.driver->create_on_host(page);
  lock.lock();
  ++heap.stats.driver_calls;
  if (enough()) {
    ++heap.stats.driver_calls;
    if (attempt([&] { heap.driver->release(handle); })) return false;
  }
  heap.pages.stock(handle, page);
  return true;
}

void Heap::release_host_pages() {
  const std::scoped_lock lock{state_->mutex};
  if (!state_->timelines.capturing()) state_->pages.release_idle(Tier::host);
}

Span* HeapState::spill(const Request& request, Bytes size, std::string& cause) {
  if (pages.host_limit == 0_B || !may_spill(request)) return nullptr;
  Lane& lane = lane_for(request, true);
  if (lane.small.paused || lane.large.paused) {
    cause += ", and it cannot spill until an unspill that failed has been called again";
    return nullptr;
  }
  try {
    Span* const block = place(size <= lane.small.page_size / 2 ? lane.small : lane.large, size, last_effort());
    if (notify_of_spill != nullptr && stats.spilled_bytes.current != 0) attempt([this] { notify_of_spill(*driver); });
    return block;
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    cause = concat(cause, ", and it cannot spill: ", error.what());
    return nullptr;
  }
}

bool Backing::unspill(Extent& extent, std::uint32_t slot, const PageCopy& save, const PageCopy& restore) {
  Arena& arena = *extent.arena;
  Page& old = *extent.slots[slot].page;
  const Site home = old.home;
  std::vector<Site> sites = old.sites;
  std::erase_if(sites, [&](Site site) { return site.extent != &extent || site.slot != slot; });

  std::vector<Page*> fresh;
  pages_->begin_claims();
  try {
    fresh = pages_->gather({.arena = &arena, .pages = 1, .effort = Effort::desperate});
  } catch (const Error& error) {
    if (error.code() != Code::out_of_memory) throw;
    return false;
  }
  const Finally tidy{[&] { pages_->release_unmapped(fresh); }};
  if (!aliasing_) pages_->unmap(fresh[0]->sites);
  extent.paused_sites.reserve(extent.paused_sites.size() + sites.size());
  save(range_of(home));

  try {
    for (const Site site : sites) {
      pages_->unmap({site});
      pages_->map(site, fresh);
    }
    restore(range_of(home));
  } catch (...) {
    pause(arena, extent.slots[slot]);
    extent.paused_sites.insert(extent.paused_sites.end(), sites.begin(), sites.end());
    throw;
  }
  vacate(arena, extent.slots[slot]);
  employ(home);
  journal_->flush();
  return true;
}

void Backing::rescue(Extent& extent, std::uint32_t slot, const PageCopy& restore) {
  try {
    for (const Site site : extent.paused_sites) {
      if (site.slot == slot) refill(extent, site.view, {.first = slot, .last = slot});
    }
    restore(range_of(extent.slots[slot].page->home));
  } catch (...) {
    pause(*extent.arena, extent.slots[slot]);
    throw;
  }
  unmark_paused(*extent.arena, extent.slots[slot]);
}

}  // namespace pagewell
