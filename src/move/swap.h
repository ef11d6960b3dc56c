// The contents of one device's paged-out pages: in host memory while that lasts, and then on disk. Copies stay after
// their pages return, so a page that has not changed leaves again with no copy. So does one that is all zeroes.
#pragma once

#include <map>

#include "move/backup.h"

namespace pagewell {

/// Where contents may go.
struct SwapPlace {
  Keep keep = Keep::host;
  Bytes host_limit = Bytes{~std::uint64_t{0}};
  std::string folder{};
};

/// Only the pager calls it.
class Swap {
 public:
  Swap(Driver& driver, Captures& captures);
  Swap(const Swap&) = delete;
  Swap& operator=(const Swap&) = delete;
  ~Swap();

  std::vector<Fingerprint> fingerprints(std::span<const LivePage> pages) { return host_.fingerprints(pages); }
  /// Whether a page with these contents can leave with no copy. If not, its earlier copy may be gone.
  bool covers(const LivePage& page, Fingerprint contents, const SwapPlace& place);
  /// `meanwhile` may run while they are copied.
  void save(std::span<const LivePage> pages, std::span<const Fingerprint> contents, const SwapPlace& place,
            const std::function<void()>& meanwhile);

  /// Pages that were on disk are complete on return.
  void start_restoring(std::span<const LivePage> pages);
  void finish_restoring() { host_.finish_restoring(); }
  void abandon_restoring() noexcept;

  void drop(SlotId slot) noexcept;
  /// `slots` are in order.
  void drop_all_but(std::span<const SlotId> slots) noexcept;

 private:
  bool host_has_room(std::span<const LivePage> pages, const SwapPlace& place) const;
  Fingerprint of_zeroes(Bytes size);

  std::string folder_;
  std::uint64_t seed_;
  Backup host_;
  Backup disk_;
  std::map<Bytes, Fingerprint> zeroes_;
};

}  // namespace pagewell
