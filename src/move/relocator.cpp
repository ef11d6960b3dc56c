#include "move/relocator.h"

#include <array>
#include <thread>

#include "base/finally.h"

namespace pagewell {
namespace {

using namespace std::chrono_literals;

/// Pages whose copies run together. Up to four batches are under way: two in each direction.
constexpr std::size_t batch = 8;
constexpr std::size_t batches = 4;
constexpr std::size_t longest_run = 64;  // Of pages that are remapped together.

/// The device has finished all its work, so there is nothing to wait for.
Need without_waiting() { return {.effort = Effort::thrifty, .caller = {}}; }

}  // namespace

Relocator::Relocator(HeapLock& lock, Driver& driver, PageTable& table, IdlePages& idle, Picker& picker, Slots& slots,
                     HostCopies& copies, Quota& quota, Fences& fences, Stats& stats)
    : lock_{&lock},
      driver_{&driver},
      capabilities_{driver.capabilities()},
      table_{&table},
      idle_{&idle},
      picker_{&picker},
      slots_{&slots},
      copies_{&copies},
      quota_{&quota},
      fences_{&fences},
      stats_{&stats} {}

template <class Call>
auto Relocator::ask(const Call& call) {
  ++stats_->driver_calls;
  return lock_->unlocked(call);
}

template <class Call>
void Relocator::insist(const Call& call) {
  for (auto pause = 1ms;; pause *= 4) {
    try {
      ask(call);
      return;
    } catch (const Error& error) {
      if (pause > 2s) throw Lost{error};
    }
    lock_->unlocked([pause] { std::this_thread::sleep_for(pause); });
  }
}

Counters Relocator::carry_out(const Moves& moves, UseTable::Time now) {
  now_ = now;
  moved_ = {};
  // Blocks may be freed whenever the lock is dropped, and their pages must stay busy.
  std::vector<Site> held;
  for (const auto* pages : {&moves.splits, &moves.out, &moves.in}) {
    for (const PageUse& one : *pages) held.push_back(one.page->home);
  }
  for (const Site site : held) Slots::hold(*site.extent, {site.slot, site.slot});
  const Finally let_go{[&]() PAGEWELL_IN_TURN {
    for (const Site site : held) slots_->let_go(*site.extent, {site.slot, site.slot});
  }};
  if (!capabilities_.aliasing) {
    count_as_device(moves.in);
    return moved_;
  }

  Range scratch{.start = {}, .size = capabilities_.largest_page() * batch * batches};
  free_scratch_.resize(batches);
  const auto prepare = [&] {
    driver_->copier().finish();  // It makes its queues now, while that may still fail.
    scratch.start = driver_->reserve(scratch.size);
  };
  if (!attempt([&]() PAGEWELL_IN_TURN { ask(prepare); })) return {};
  for (std::size_t index = 0; index < batches; ++index) {
    free_scratch_[index] = scratch.start + capabilities_.largest_page() * batch * index;
  }
  std::deque<PageUse> returning;
  for (const PageUse& one : moves.splits) {
    for (const PageUse& piece : split(one)) {
      returning.push_back(piece);
      held.push_back(piece.page->home);
    }
  }
  returning.insert(returning.end(), moves.in.begin(), moves.in.end());
  swap_tiers(evict_to_copies(moves.out), std::move(returning));
  release_spares();
  attempt_twice([&]() PAGEWELL_IN_TURN { ask([&] { driver_->unreserve(scratch); }); });
  return moved_;
}

/// Leaves the page mapped only where its blocks are, since each mapping has to be made anew.
void Relocator::drop_needless_mappings(const PageUse& one) {
  const Site home = one.page->home;
  std::vector<Site> needless = one.page->sites;
  std::erase_if(needless, [&](Site site) PAGEWELL_LOCKED {
    const bool in_use = site.extent == home.extent && site.slot == home.slot && (one.views >> site.view & 1U) != 0;
    return site == home || in_use || !fences_->passed(mapping_at(site).last_use);
  });
  table_->unmap(needless);
}

// Splitting

/// Where the device is too full even for the pieces, they start on the host. It returns those, held.
std::vector<PageUse> Relocator::split(const PageUse& one) {
  Page& large = *one.page;
  const Site home = large.home;
  Extent& extent = *home.extent;
  std::list<Page> pieces;
  try {
    drop_needless_mappings(one);
    std::vector<Site> others;
    for (Site site{&extent, 0, home.slot}; site.view < extent.views.size(); ++site.view) {
      const Mapping& mapping = mapping_at(site);
      if (mapping.page == nullptr || mapping.page == &large) continue;
      if (!fences_->passed(mapping.last_use)) return {};
      others.push_back(site);
    }
    const auto elsewhere = [&](Site site) { return site.extent != &extent || site.slot != home.slot; };
    if (std::ranges::any_of(large.sites, elsewhere)) return {};
    table_->unmap(others);
    Slots::prepare_split(extent, home.slot, capabilities_.small_page);
    pieces = make_pieces(one);
    fill_pieces(pieces);
  } catch (const Lost&) {
    throw;
  } catch (const Error&) {
    for (const Page& piece : pieces) insist([&] { driver_->release(piece.handle); });
    return {};
  }

  for (std::size_t index = 0; index < large.sites.size(); ++index) {
    insist([&, range = range_of(large.sites[index])] { driver_->unmap(range); });
    map_pieces(pieces, index);
  }
  insist([&] { driver_->unmap({free_scratch_.back(), capabilities_.small_page * pieces.size()}); });
  insist([&] { driver_->release(large.handle); });

  Bytes freed = large.size;
  std::vector<PageUse> on_host;
  for (Page& piece : pieces) {
    if (piece.tier == Tier::host) on_host.push_back({.page = &piece, .use = one.use, .views = one.views});
    freed -= piece.tier == Tier::host ? 0_B : piece.size;
  }
  table_->replace(slots_->begin_split(extent, home.slot), pieces);
  slots_->finish_split(extent, home.slot, home.view);
  std::erase_if(on_host, [](const PageUse& piece) { return piece.page->state != Page::State::busy; });
  for (const PageUse& piece : on_host) Slots::hold(*extent.fine, {piece.page->home.slot, piece.page->home.slot});
  quota_->refund(freed);
  return on_host;
}

/// They are in no count until they replace the large page, so the heap never shows more than its limit.
std::list<Page> Relocator::make_pieces(const PageUse& one) {
  const Site home = one.page->home;
  const auto [first, last] = home.extent->pieces_of(home.slot);
  std::list<Page> pieces;
  for (std::uint32_t slot = first; slot <= last; ++slot) {
    if ((one.pieces >> (slot - first) & 1U) == 0) continue;
    Page& piece = pieces.emplace_back();
    piece.size = capabilities_.small_page;
    piece.home = {home.extent->fine.get(), home.view, slot};
    for (const Site site : one.page->sites) piece.sites.push_back({piece.home.extent, site.view, slot});
  }
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    const auto create = [&] {
      try {
        piece->handle = driver_->create(piece->size);
      } catch (const Error& error) {
        if (error.code() != Code::out_of_memory || !capabilities_.host_pages) throw;
        piece->tier = Tier::host;
        piece->handle = driver_->create_on_host(piece->size);
      }
    };
    try {
      ask(create);
    } catch (const Error&) {
      for (auto made = pieces.begin(); made != piece; ++made) insist([&] { driver_->release(made->handle); });
      throw;
    }
  }
  return pieces;
}

/// They stay mapped at the next scratch addresses, since a page with no mapping loses its contents.
void Relocator::fill_pieces(const std::list<Page>& pieces) {
  std::vector<PageHandle> handles;
  std::vector<Range> sources;
  for (const Page& piece : pieces) {
    handles.push_back(piece.handle);
    sources.push_back(range_of(piece.home));
  }
  const Range scratch{free_scratch_.back(), capabilities_.small_page * handles.size()};
  ask([&] { driver_->map(scratch.start, capabilities_.small_page, handles); });
  const bool copied = lock_->unlocked([&] {
    Copier& copier = driver_->copier();
    const bool queued = attempt([&] {
      for (Address to = scratch.start; const Range from : sources)
        copier.copy_page(std::exchange(to, to + from.size), from, false);
    });
    return attempt([&] { copier.finish(); }) && queued;
  });
  if (copied) return;
  insist([&] { driver_->unmap(scratch); });
  throw Error{Code::driver, "a page could not be copied"};
}

/// Maps each at its site number `site`.
void Relocator::map_pieces(const std::list<Page>& pieces, std::size_t site) {
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    const Address start = range_of(piece->sites[site]).start;
    std::vector<PageHandle> run;
    for (const std::uint32_t first = piece->home.slot;
         piece != pieces.end() && piece->home.slot == first + run.size();) {
      run.push_back((piece++)->handle);
    }
    insist([&] { driver_->map(start, capabilities_.small_page, run); });
    stats_->pages_mapped += run.size();
  }
}

// Between the device and the host

/// Returns the pages that have no copy.
std::deque<PageUse> Relocator::evict_to_copies(std::span<const PageUse> out) {
  const std::vector<Page*> copies = copies_->take(out);
  std::deque<PageUse> rest;
  std::vector<Transfer> unchanged;
  for (std::size_t index = 0; index < out.size(); ++index) {
    const PageUse& one = out[index];
    if (copies[index] == nullptr) {
      rest.push_back(one);
      continue;
    }
    attempt([&]() PAGEWELL_IN_TURN { drop_needless_mappings(one); });
    unchanged.push_back({.page = one.page, .spare = copies[index], .use = one.use, .home = {}});
  }
  remap(unchanged);
  for (const Transfer& transfer : unchanged) {
    idle_->put(*transfer.spare);
    note_evicted(transfer);
  }
  return rest;
}

void Relocator::note_evicted(const Transfer& transfer) {
  const UseTable::Use& use = transfer.use;
  transfer.page->exile = {.evicted_at = now_ + 1, .used_before = use.last, .period = use.period, .used_last = now_};
  moved_.moved_out += transfer.page->size;
}

/// No copy is under way, and nothing else can reach the scratch addresses.
void Relocator::note_contents(Transfers& arrived) {
  std::vector<Range> mappings;
  for (const Transfer& one : arrived) mappings.push_back({one.scratch, one.home.size});
  const std::vector<Fingerprint> sums = copies_->fingerprints(mappings);
  for (std::size_t index = 0; index < sums.size(); ++index) arrived[index].contents = sums[index];
}

/// While one batch is copied each way, the next to leave and the last to arrive get their mappings.
void Relocator::swap_tiers(std::deque<PageUse> out, std::deque<PageUse> in) {
  Transfers leaving;
  Transfers arriving;
  while (!out.empty() || !in.empty() || !leaving.empty() || !arriving.empty()) {
    Transfers next = begin_transfers(out, false);
    remap(next);  // Their addresses lead to host pages from now on, which `queue_copies` fills.
    for (const Transfer& transfer : next) note_evicted(transfer);
    finish_copies(leaving, arriving);
    if (out.empty() && next.empty()) note_contents(arriving);  // Or evictions would overwrite their host pages.
    end_transfers(std::exchange(leaving, std::move(next)));
    const Transfers arrived = std::exchange(arriving, begin_transfers(in, !out.empty() || !leaving.empty()));
    queue_copies(leaving, arriving);
    remap(arrived);
    end_transfers(arrived);
    for (const Transfer& transfer : arrived) {
      transfer.page->copy = transfer.spare->holds = transfer.contents;
      transfer.page->returned_at = transfer.page->copied_at = now_ + 1;
      moved_.moved_in += transfer.page->size;
    }
  }
}

/// Takes a spare page of the other tier for each of the next few, and maps the device's pages at scratch addresses.
/// After a refusal the rest stay where they are.
Relocator::Transfers Relocator::begin_transfers(std::deque<PageUse>& pages, bool more_room_comes) {
  Transfers begun;
  std::vector<Page*> spares;
  std::vector<PageHandle> on_device;
  begun.reserve(batch);
  on_device.reserve(batch);
  for (; !pages.empty() && begun.size() < batch; pages.pop_front()) {
    const PageUse& one = pages.front();
    const Bytes size = one.page->size;
    if (!begun.empty() && size != begun.front().home.size) break;
    const bool has_spare = attempt([&]() PAGEWELL_IN_TURN {
      drop_needless_mappings(one);
      picker_->pick(without_waiting(), one.on_host() ? Tier::device : Tier::host, size, 1, spares);
    });
    if (!has_spare) {
      table_->give_up(std::span{spares}.subspan(begun.size()));
      spares.resize(begun.size());
      if (!more_room_comes) pages.clear();
      break;
    }
    begun.push_back({.page = one.page,
                     .spare = spares.back(),
                     .use = one.use,
                     .home = range_of(one.page->home),
                     .scratch = free_scratch_.back() + size * begun.size()});
    on_device.push_back(one.on_host() ? spares.back()->handle : one.page->handle);
  }
  if (begun.empty()) return {};

  const bool mapped = attempt([&]() PAGEWELL_IN_TURN {
    std::vector<Site> sites;
    for (const Page* spare : spares) sites.insert(sites.end(), spare->sites.begin(), spare->sites.end());
    table_->unmap(sites);
    ask([&] { driver_->map(begun.front().scratch, begun.front().home.size, on_device); });
  });
  if (!mapped) {
    table_->give_up(spares);
    pages.clear();
    return {};
  }
  free_scratch_.pop_back();
  return begun;
}

void Relocator::queue_copies(const Transfers& leaving, const Transfers& arriving) {
  const auto queue = [&] {
    Copier& copier = driver_->copier();
    for (const Transfer& one : leaving) copier.copy_page(one.home.start, {one.scratch, one.home.size}, true);
    for (const Transfer& one : arriving) copier.copy_page(one.scratch, one.home, false);
  };
  all_queued_ = lock_->unlocked([&] { return attempt(queue); }) && all_queued_;
}

void Relocator::finish_copies(const Transfers& leaving, const Transfers& arriving) {
  if (leaving.empty() && arriving.empty()) return;
  for (auto pause = 1ms;; pause *= 4) {
    const bool finished = lock_->unlocked([this] { return attempt([this] { driver_->copier().finish(); }); });
    if (std::exchange(all_queued_, true) && finished) return;
    if (pause > 2s) throw Lost{Error{Code::driver, "its copies keep failing"}};
    lock_->unlocked([pause] { std::this_thread::sleep_for(pause); });
    queue_copies(leaving, arriving);
  }
}

/// Gives each page its spare's memory, at all its addresses.
void Relocator::remap(std::span<const Transfer> transfers) {
  const auto follows = [](const Page& before, const Page& after) {
    return before.sites.size() == 1 && after.sites.size() == 1 &&
           after.home == Site{before.home.extent, before.home.view, before.home.slot + 1};
  };
  while (!transfers.empty()) {
    const Page& first = *transfers.front().page;
    std::array<PageHandle, longest_run> handles{transfers.front().spare->handle};
    std::size_t count = 1;
    for (; count < std::min(transfers.size(), handles.size()) &&
           follows(*transfers[count - 1].page, *transfers[count].page);
         ++count) {
      handles.at(count) = transfers[count].spare->handle;
    }
    for (const Site site : first.sites) {
      const Address start = range_of(site).start;
      insist([&] { driver_->unmap({start, first.size * count}); });
      insist([&] { driver_->map(start, first.size, std::span{handles}.first(count)); });
      stats_->pages_mapped += count;
    }
    for (const Transfer& transfer : transfers.first(count)) table_->exchange(*transfer.page, *transfer.spare);
    transfers = transfers.subspan(count);
  }
}

void Relocator::end_transfers(const Transfers& transfers) {
  if (transfers.empty()) return;
  const Transfer& first = transfers.front();
  insist([&] { driver_->unmap({first.scratch, first.home.size * transfers.size()}); });
  free_scratch_.push_back(first.scratch);
  for (const Transfer& transfer : transfers) idle_->put(*transfer.spare);
}

/// On the CPU both tiers are the same memory.
void Relocator::count_as_device(std::span<const PageUse> pages) {
  attempt([&]() PAGEWELL_IN_TURN {
    for (const PageUse& one : pages) {
      picker_->make_room(without_waiting(), one.page->size);
      table_->count_as_device(*one.page);
      moved_.moved_in += one.page->size;
    }
  });
}

/// The device's pages that evictions have freed have no address, and snapshots could not show them.
void Relocator::release_spares() noexcept {
  attempt([this]() PAGEWELL_IN_TURN {
    std::vector<Page*> spares;
    for (Page& page : table_->pages()) {
      if (page.state == Page::State::idle && page.sites.empty() && page.tier == Tier::device) spares.push_back(&page);
    }
    for (Page* page : spares) idle_->take(*page);
    table_->give_up(spares);
  });
}

}  // namespace pagewell
