// The device's pages and their mappings: when to create one, which idle one to take, and how to give one back.
#pragma once

#include <array>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "heap/budget.h"
#include "heap/journal.h"
#include "heap/layout.h"

namespace pagewell {

/// How hard an allocation tries.
enum class Effort : std::uint8_t {
  usual,
  quiet,      // No event calls, because a graph is being captured.
  desperate,  // The device or the limit has refused once: wait for any idle page rather than create one.
};

struct Need {
  Arena* arena = nullptr;
  std::size_t pages = 0;
  Bytes block{};  // The size that is about to become live.
  Effort effort = Effort::usual;
  Tier tier = Tier::device;
};

class PagePool {
 public:
  PagePool(Driver& driver, Timelines& timelines, Journal& journal, Stats& stats);

  // The warm path

  /// Starts a search. Within it, `claim` succeeds once a page.
  void begin_claims() { ++claim_; }
  bool claim(Page& page) const { return std::exchange(page.claim, claim_) != claim_; }
  /// An idle page starts to back a slot, through its mapping at `site`.
  void employ(Page& page, Site site) noexcept;
  void retire(Page& page, Fence last_use) noexcept;

  // The rest

  /// Idle, unclaimed pages for `need`: existing ones or new, all or none. Their last uses may be unfinished.
  std::vector<Page*> gather(const Need& need);
  /// Maps `pages` at the slots from `first` on.
  void map(Site first, std::span<Page* const> pages);
  /// Waits for the last use of each mapping, and removes it.
  void unmap(std::vector<Site> sites);
  /// Releases those of `pages` that are the device's and have no mapping.
  void release_unmapped(std::span<Page* const> pages) noexcept;
  void release_idle(Tier tier = Tier::device);
  /// The caller knows that their last uses have finished.
  void release_offered();
  /// Every mapped range.
  [[nodiscard]] std::vector<Range> mapped_ranges() const;

  /// Takes a host page that was made elsewhere.
  void stock(PageHandle handle, Bytes size) { adopt(handle, size, Tier::host); }

  /// Makes room for `size` of memory from elsewhere, within the limit, by releasing idle pages.
  void make_room(Bytes size, Effort effort);
  /// How much more the limit, the budget and the device would give now.
  [[nodiscard]] Bytes room() const;
  /// How many pages of `size` a block that spills may still get from the device.
  [[nodiscard]] std::size_t left_on_device(Bytes size) const;
  /// Forgets the peaks that decide how many idle pages are kept.
  void forget_peaks() { peak_live_ = peak_busy_ = 0_B; }
  void note_live() { peak_live_ = std::max(peak_live_, awake()); }
  void note_paused() const noexcept {
    if (budget_ != nullptr) budget_->note_paused(stats_->paused_bytes);
  }
  void set_budget(Budget* budget);
  [[nodiscard]] Budget* budget() const { return budget_; }
  /// Asks the budget, before memory is obtained. `count_returned` refunds it.
  void charge(Bytes size);
  void refund(Bytes size) noexcept;
  /// Counts memory as held, or no longer.
  void count_held(bool small, Bytes size);
  void count_returned(bool small, Bytes size);

  /// Each timeline needs its own idle lists before pages retire on it.
  void admit(const Timeline& timeline) { idle_.resize(std::max(idle_.size(), timeline.index() + 1)); }
  [[nodiscard]] std::list<Page>& pages() { return pages_; }
  /// Calls `visit(page)` for each page in the idle lists.
  template <class Visit>
  void for_each_idle(Tier tier, Visit visit) const {
    for (const auto& tiers : idle_) {
      for (const IdleList& list : tiers[raw(tier)]) {
        for (Page* page = list.oldest; page != nullptr; page = page->newer) visit(*page);
      }
    }
  }

  std::optional<Bytes> limit;
  Bytes host_limit{};  // Zero: the heap does not spill.

 private:
  struct IdleList {
    Page* oldest = nullptr;
    Page* newest = nullptr;
  };

  [[nodiscard]] Bytes held() const { return Bytes{stats_->held_bytes.all.current}; }
  [[nodiscard]] Bytes awake() const { return excess(Bytes{stats_->live_bytes.all.current}, stats_->paused_bytes); }
  [[nodiscard]] Bytes allowance(Bytes block) const;
  IdleList& list_of(const Timeline& timeline, Tier tier, Bytes size) {
    return idle_[timeline.index()][raw(tier)][size == capabilities_.small_page ? 0 : 1];
  }
  void unlink(Page& page) noexcept;
  template <class Suits>
  void pick(const IdleList& list, std::size_t wanted, std::vector<Page*>& picked, Suits suits);
  void pick_from_any_stream(const Need& need, std::size_t wanted, std::vector<Page*>& picked);
  void shed(Bytes growth, Bytes ceiling, Effort effort);
  void create(Bytes size, std::size_t count, std::vector<Page*>& picked);
  void create_on_host(Bytes size, std::size_t count, std::vector<Page*>& picked);
  Page& adopt(PageHandle handle, Bytes size, Tier tier = Tier::device);
  void release(std::span<Page* const> pages);
  void release_one(Page& page);

  Driver* driver_;
  Capabilities capabilities_;
  Timelines* timelines_;
  Journal* journal_;
  Stats* stats_;
  Budget* budget_ = nullptr;
  std::list<Page> pages_;
  std::vector<std::array<std::array<IdleList, 2>, 2>> idle_;  // By timeline, tier, then small and large.
  std::uint64_t claim_ = 0;
  Bytes peak_live_{};
  Bytes peak_busy_{};
};

}  // namespace pagewell
