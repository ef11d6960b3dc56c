// Puts pages under a block, with no driver call if some view already has suitable ones.
//
// Mappings outlast blocks, and a page may be mapped under several slots, though it backs one at a time. A loop can
// need different pages under one slot at different moments. Mapping them there in turn would cost driver calls in
// every pass, so each arrangement is kept, in a view of its own.
#pragma once

#include <optional>

#include "heap/addresses.h"
#include "heap/page_pool.h"
#include "heap/suspension.h"

namespace pagewell {

class Backing {
 public:
  Backing(const Capabilities& capabilities, PagePool& pages, Addresses& addresses, Journal& journal, Stats& stats)
      : aliasing_{capabilities.aliasing}, pages_{&pages}, addresses_{&addresses}, journal_{&journal}, stats_{&stats} {}

  /// Counts a block into the slots under it, and returns the view that it must use. After a failure every slot is as
  /// it was.
  std::uint32_t attach(Extent& extent, Bytes offset, Bytes size, Effort effort);
  /// Whether `occupy` could follow with no driver call.
  bool ready(Extent& extent, std::uint32_t view, SlotRange slots);
  void occupy(Extent& extent, std::uint32_t view, SlotRange slots) noexcept;
  void detach(const Span& block) noexcept;
  /// Lets go of the slots that only the arena's pin kept.
  void unpin(Arena& arena) noexcept;

  /// Makes the pages of the extent's slots idle, whatever blocks they have.
  void pause(Extent& extent) noexcept;
  /// Gives paused slots pages again, mapped in `view`. They stay marked as paused.
  void refill(Extent& extent, std::uint32_t view, SlotRange slots);
  /// Gives the slot a device page for its host page, and says whether one was to be had. All work has finished. A
  /// failure after `save` strands the slot: it has no page, and counts as paused.
  bool unspill(Extent& extent, std::uint32_t slot, const PageCopy& save, const PageCopy& restore);
  /// Gives a stranded slot a page of either tier. After a failure it is still stranded.
  void rescue(Extent& extent, std::uint32_t slot, const PageCopy& restore);
  void unmark_paused(Arena& arena, Slot& slot) noexcept;
  void listen(PauseListener* listener) { listener_ = listener; }

 private:
  struct Job;
  struct Plan;

  [[nodiscard]] bool in_order(const Page& page, const Arena& arena) const {
    // A page with one mapping was last used through it.
    return page.last_use.timeline == arena.order || page.last_use.passed() || !aliasing_;
  }
  Job job_for(Extent& extent, SlotRange slots, Bytes size, Effort effort);
  Plan plan_for(const Job& job, std::uint32_t view);
  std::vector<Page*> gather(const Job& job, const Plan& plan);
  bool recurs(const Extent& extent, SlotRange slots, Bytes size);
  std::uint32_t choose_view(const Job& job);
  std::uint32_t remap(Extent& extent, SlotRange slots, Bytes size, Effort effort);
  void supply(const Job& job, std::uint32_t view);
  void employ(Site site) noexcept;
  void carry_out(const Plan& plan, Site first);
  void vacate(Arena& arena, Slot& slot) noexcept;
  void pause(Arena& arena, Slot& slot) noexcept;

  bool aliasing_;
  PagePool* pages_;
  Addresses* addresses_;
  Journal* journal_;
  Stats* stats_;
  PauseListener* listener_ = nullptr;
  std::vector<std::uint64_t> recent_remaps_ = std::vector<std::uint64_t>(4096);
};

}  // namespace pagewell
