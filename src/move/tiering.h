// Which pages belong on the host, and which are worth splitting. It calls no driver, and a wrong choice costs only
// time.
//
// At a shortage, pages that the program's loop no longer uses are evicted. Beyond those there are two ways:
//
// - The new block takes host pages. That is the cheaper for a spike of temporaries that are written and read once.
// - Pages of the loop are evicted, least recently used first. That starts once new blocks have *paid more rent*, in
//   uses over the link, than evictions would have cost.
//
// In a loop over more than fits, the second evicts each page just before its use, and so moves all of them in every
// pass. Hence the *horizon*: once evicted pages keep being wanted that soon, pages of about their age are left alone.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "move/survey.h"

namespace pagewell {

struct Moves {
  std::vector<PageUse> splits;
  std::vector<PageUse> out;
  std::vector<PageUse> in;

  [[nodiscard]] bool any() const { return !splits.empty() || !out.empty() || !in.empty(); }
};

/// Room on the device, and since when it has been unused.
struct Vacancy {
  UseTable::Time since = 0;
  Bytes size{};
};

class Tiering {
 public:
  using Time = UseTable::Time;
  using Pages = std::span<const PageUse>;

  struct Shortage {
    Bytes lacking{};
    bool may_evict = false;
    bool may_spill = false;  // The request could take host pages itself.
  };

  explicit Tiering(Bytes small_page) : small_page_{small_page} {}

  /// Splits, and then evictions. Unless the request may spill, it does nothing that would not be enough.
  [[nodiscard]] Moves for_shortage(Pages pages, Shortage shortage, Time now) const;
  /// Splits the pages that are at least half unused, if that frees a few.
  [[nodiscard]] Moves for_neighbour(Pages pages) const;
  /// For host pages that were used after `since`. One comes back if some room on the device has gone unused for as
  /// long as it took to be used twice. That may be room under a block which is overdue.
  [[nodiscard]] Moves for_uses(Pages pages, std::vector<Vacancy> vacancies, Time since, Time now) const;
  /// For the call at that time, whose kernel works on tiles. Such a kernel reads an input once for each row or column
  /// of tiles, which over the link can take seconds. So an input comes back first if it is a new block that was just
  /// written, or if the kernel's other blocks are larger. Weights and a lasting cache in decoding are neither.
  [[nodiscard]] Moves for_tiles(Pages pages, Bytes room, Time call) const;
  /// Brings back what fits: small pages first, since they are used the most for their size, and then the hottest.
  [[nodiscard]] static Moves for_room(Pages pages, Bytes room);
  /// Brings back the `wanted` pages, whatever must leave for them.
  [[nodiscard]] static Moves for_wanted(Pages pages, Bytes room);

  /// The pages that a shortage of `size` would evict, of those that the program has stopped using.
  [[nodiscard]] std::vector<PageUse> next_to_leave(Pages pages, Bytes size, Time now) const;

  /// Counts the uses of host pages, and judges their evictions. It comes before `for_uses`.
  void learn(Pages pages, Time now);
  void note_moved(Bytes out, Bytes in) { returned_ = out != 0_B ? 0_B : returned_ + in; }

 private:
  [[nodiscard]] Bytes gain_of(const PageUse& one) const;
  [[nodiscard]] std::vector<PageUse> sparse(Pages pages, bool at_least_half) const;

  [[nodiscard]] std::vector<PageUse> to_evict(Pages pages, Bytes size, std::optional<Time> age, Time now) const;
  [[nodiscard]] std::vector<PageUse> needed_last(Pages pages, Bytes size, Time now) const;

  void note_rent(Bytes rent, Bytes spilled, Time now);

  /// Of the blocks that began on the host.
  struct Spike {
    Time last_use = 0;
    Bytes rent{};
    Bytes peak{};
  };

  Bytes small_page_;
  Spike spike_;
  Time evicts_in_use_until_ = 0;
  Bytes returned_{};   // Since the last eviction.
  Bytes regretted_{};  // Evicted too soon, less what was not.
  Time horizon_ = 0;
  Time horizon_ends_ = 0;
};

}  // namespace pagewell
