// A piece of physical memory, and where it is mapped.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "base/use_table.h"
#include "driver/driver.h"
#include "place/layout.h"
#include "place/types.h"

namespace pagewell {

enum class Tier : std::uint8_t { device, host };

/// For a page that is new or comes from a pool, whose graphs replay on any stream.
inline constexpr Stream no_stream{~std::uintptr_t{0}};

struct IdleList;

/// What a page lacks from the moment that it starts to be paged out until its contents are back.
struct Absence {
  SlotId slot;  // Where its contents are filed.
  Bytes extent_size{};
  std::vector<Site> unmapped{};  // Those of its sites that the driver does not have.
  bool released = false;         // Its handle is void.
};

struct Page {
  enum class State : std::uint8_t {
    idle,
    in_transit,  // It is set aside, to be mapped, released or filled with a copy.
    busy,        // It backs a slot.
  };

  PageHandle handle{};
  Bytes size{};
  Tier tier = Tier::device;
  State state = State::in_transit;
  bool exposed = false;  // NCCL or a network card may have mapped it since it became busy.

  // Unless it is busy. Its stream may use it again at once, and any other once `last_use` has passed.
  Stream stream = no_stream;
  Epoch last_use = 0;

  // While it is idle.
  IdleList* list = nullptr;
  Page* older = nullptr;
  Page* newer = nullptr;
  UseTable::Time idle_since = 0;

  /// What has happened since it went to the host.
  struct Exile {
    UseTable::Time evicted_at = 0;  // Zero if it began there.
    UseTable::Time used_before = 0;
    UseTable::Time period = 0;     // Of its uses before.
    UseTable::Time used_last = 0;  // As far as anyone has looked.
    unsigned uses = 0;
  } exile;
  UseTable::Time returned_at = 0;

  // For move/host_copies.h.
  std::optional<Fingerprint> holds;  // Only while it is an idle host page with no mapping.
  std::optional<Fingerprint> copy;   // A hint: what the latest copy of this page holds.
  UseTable::Time copied_at = 0;

  /// The region in which its unused bytes were zeroed for sharing, if it has been in no other since.
  std::optional<RegionId> scrubbed_for;

  std::uint64_t search = 0;  // The latest search that chose it, so that none chooses it for two slots.
  Site home;                 // Where snapshots show it: the site of its latest use. Empty if it has none.
  std::vector<Site> sites;   // All its mappings.
  std::unique_ptr<Absence> absence;
  std::list<Page>::iterator self;
};

/// The sites at which snapshots and the history show the extent's pages.
inline std::vector<Site> home_sites(Extent& extent) {
  std::vector<Site> sites = mapped_sites(extent);
  std::erase_if(sites, [](Site site) { return mapping_at(site).page->home != site; });
  return sites;
}

}  // namespace pagewell
