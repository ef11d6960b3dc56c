#include "region/regions.h"

#include <algorithm>

#include "base/environment.h"
#include "base/host_memory.h"
#include "base/text.h"
#include "region/backup.h"
#include "region/janitor.h"

namespace pagewell {
namespace {

std::string list_of(std::span<const std::string> tags) {
  constexpr std::size_t most_shown = 12;
  std::string list;
  for (const std::string& tag : tags.first(std::min(tags.size(), most_shown))) {
    list += (list.empty() ? "" : ", ") + in_quotes(tag);
  }
  return tags.size() > most_shown ? concat(list, " and ", tags.size() - most_shown, " more") : list;
}

template <class Range, class Project>
std::vector<std::string> distinct_tags(const Range& regions, Project region_of) {
  std::vector<std::string> tags;
  for (const auto& item : regions) {
    const std::string& tag = region_of(item).settings.tag;
    if (std::ranges::find(tags, tag) == tags.end()) tags.push_back(tag);
  }
  return tags;
}

/// Runs `step`, and adds to its error what was asked for, the state that is left, and the remedy.
template <class Step>
void explaining(bool pausing, const std::vector<Region*>& regions, Step step) {
  try {
    step();
  } catch (const Error& error) {
    const char* remedy = "";
    if (error.code() == Code::out_of_memory) {
      remedy = pausing ? " Free some host memory, or keep the region on disk, then retry."
                       : " Pause another region or free some memory, then retry.";
    } else if (error.code() == Code::storage) {
      remedy = pausing ? " Free some disk space, or set PAGEWELL_BACKUP_DIR to a writable folder with room, then retry."
                       : " Check the disk, then retry.";
    } else if (error.code() == Code::damaged) {
      remedy = " Free its tensors, resume it, and load them again.";
    }
    const std::string tags =
        list_of(distinct_tags(regions, [](const Region* region) -> const Region& { return *region; }));
    throw Error{error.code(), "cannot ",        pausing ? "pause " : "resume ",     tags,  ": ",
                error.what(), ". It is still ", pausing ? "in memory." : "paused.", remedy};
  }
}

}  // namespace

/// One heap's backups, guarded by that heap's lock.
class Regions::Backups final : public PauseListener {
 public:
  Backups(Heap& heap, const Regions& regions) : heap_{&heap}, regions_{&regions} {}

  Backup& of(const Region& region) {
    if (Backup* const backup = find(region.id)) return *backup;
    std::unique_ptr<Store> store;
    if (region.settings.keep == Keep::host) store = make_host_store(*heap_);
    if (region.settings.keep == Keep::disk)
      store = make_disk_store(*heap_, [this] { return regions_->backup_folder(); });
    return all_.try_emplace(region.id, heap_->driver(), std::move(store)).first->second;
  }

  Backup* find(RegionId region) {
    const auto found = all_.find(region);
    return found == all_.end() ? nullptr : &found->second;
  }

  void clear(RegionId region) noexcept {
    if (Backup* const backup = find(region)) backup->clear();
  }

  void emptied(RegionId region, SlotId slot) noexcept override {
    if (Backup* const backup = find(region)) backup->drop(slot);
  }

 private:
  Heap* heap_;
  const Regions* regions_;
  std::map<RegionId, Backup> all_;
};

struct Regions::Stopped {
  Heap* heap;
  Suspension suspension;
  Backups* backups;
};

Regions::Regions(std::function<std::vector<Heap*>()> heaps) : heaps_{std::move(heaps)} {}

Regions::~Regions() {
  for (const auto& [heap, backups] : backups_) {
    Suspension suspension{*heap};
    suspension.listen(nullptr);
    for (const Region& region : regions_) backups->clear(region.id);
  }
  janitor::settle();
}

const Region& Regions::define(const RegionSettings& settings) {
  if (settings.tag.empty() || settings.tag.size() > longest_tag || settings.tag.find('\0') != std::string::npos) {
    throw Error{Code::invalid_argument,
                "a region's tag must be 1 to ",
                longest_tag,
                " bytes long, with no null character. Choose another than ",
                in_quotes(settings.tag),
                "."};
  }
  const std::scoped_lock lock{mutex_};
  bool paused = false;
  for (const Region& region : regions_) {
    if (region.settings == settings) return region;
    if (region.settings.tag != settings.tag) continue;
    if (region.settings.memory != settings.memory) {
      throw Error{Code::invalid_argument, concat("region ", in_quotes(settings.tag),
                                                 " already has another kind of memory. Give each kind its own tag.")};
    }
    paused = region.paused;
  }
  if (regions_.size() == most_regions) {
    throw Error{Code::invalid_argument, "cannot create region ",    in_quotes(settings.tag), ": a process can have ",
                most_regions,           ". Use earlier tags again."};
  }
  Region& region =
      regions_.emplace_back(region_id(static_cast<std::uint32_t>(regions_.size() + 1), settings.memory), settings);
  region.paused = paused;
  return region;
}

std::vector<std::string> Regions::tags() const {
  const std::scoped_lock lock{mutex_};
  return distinct_tags(regions_, std::identity{});
}

std::vector<Region*> Regions::select(std::span<const std::string> tags, bool paused, const char* verb) {
  const std::vector<std::string> known = distinct_tags(regions_, std::identity{});
  for (const std::string& tag : tags) {
    if (std::ranges::find(known, tag) != known.end()) continue;
    throw Error{Code::invalid_argument,
                "cannot ",
                verb,
                " ",
                in_quotes(tag),
                ": no region has that tag, and nothing was changed. ",
                known.empty() ? "Allocate inside a region first." : concat("Use one of ", list_of(known), ".")};
  }
  std::vector<Region*> selected;
  for (Region& region : regions_) {
    const bool named =
        tags.empty() ? !region.settings.by_name_only : std::ranges::find(tags, region.settings.tag) != tags.end();
    if (!named || region.paused != paused) continue;
    if (region.settings.memory == Memory::paged) {
      selected.push_back(&region);
    } else if (!tags.empty()) {
      throw Error{
          Code::invalid_argument,
          concat("cannot pause ", in_quotes(region.settings.tag), ": its memory is for network cards and other ",
                 "programs, which may have mapped it. Nothing was changed. Free its tensors and trim instead.")};
    }
  }
  return selected;
}

/// Locks every heap, and waits for its device: a peer's kernels may be using this device's pages.
std::vector<Regions::Stopped> Regions::stop_heaps() {
  std::vector<Stopped> stopped;
  for (Heap* heap : heaps_()) {
    std::unique_ptr<Backups>& backups =
        backups_.try_emplace(heap, std::make_unique<Backups>(*heap, *this)).first->second;
    Suspension& suspension = stopped.emplace_back(Stopped{heap, Suspension{*heap}, backups.get()}).suspension;
    suspension.listen(backups.get());
    if (suspension.capturing()) {
      throw Error{Code::wrong_state, "a graph is being captured on ", heap->driver().name(), ", which must end first"};
    }
  }
  for (Stopped& one : stopped) one.suspension.quiesce();
  return stopped;
}

void Regions::pause(std::span<const std::string> tags, std::optional<bool> retain) {
  if (const PauseHook hook = before_pause_) {
    std::vector<RegionId> ids;
    {
      const std::scoped_lock lock{mutex_};
      for (const Region* region : select(tags, false, "pause")) ids.push_back(region->id);
    }
    hook(ids);
  }
  const std::scoped_lock lock{mutex_};
  const std::vector<Region*> regions = select(tags, false, "pause");
  if (regions.empty()) return;
  explaining(true, regions, [&] {
    std::vector<Stopped> stopped = stop_heaps();
    std::vector<Backup*> new_backups;
    try {
      for (auto& [heap, suspension, backups] : stopped) {
        for (const Region* region : regions) {
          suspension.prepare_pause(region->id);
          Backup& backup = backups->of(*region);
          const std::vector<LivePage> pages = suspension.live_pages(region->id);
          backup.drop_all_but(pages);
          if (backup.size() == 0_B) new_backups.push_back(&backup);
          if (region->settings.keep != Keep::nothing) janitor::settle();  // Its memory may be needed again.
          backup.save(pages, retain.value_or(region->settings.retain), [idle = &suspension] { idle->release_idle(); });
        }
      }
    } catch (...) {
      for (Backup* backup : new_backups) backup->clear();
      janitor::settle();
      throw;
    }
    for (Stopped& one : stopped) {
      for (const Region* region : regions) one.suspension.pause(region->id);
      one.suspension.release_idle();
    }
    for (Region* region : regions) region->paused = true;
  });
}

void Regions::resume(std::span<const std::string> tags, std::optional<bool> retain) {
  const std::scoped_lock lock{mutex_};
  const std::vector<Region*> regions = select(tags, true, "resume");
  if (regions.empty()) return;
  std::vector<RegionId> ids(regions.size());
  std::ranges::transform(regions, ids.begin(), &Region::id);
  explaining(false, regions, [&] {
    std::vector<Stopped> stopped = stop_heaps();
    for (Stopped& one : stopped) {
      one.suspension.require_room(ids);
      // Where pages cost nothing until they are written, the driver will never say no.
      if (!one.heap->driver().capabilities().overcommits) continue;
      Bytes written{};
      for (const Region* region : regions) written += one.backups->of(*region).size();
      require_host_memory(written, "its pages");
    }
    try {
      for (Stopped& one : stopped) {
        for (const Region* region : regions) {
          Backup& backup = one.backups->of(*region);
          one.suspension.refill(region->id, [&](std::span<const LivePage> pages) { backup.start_restoring(pages); });
        }
      }
      for (Stopped& one : stopped) {
        for (const Region* region : regions) one.backups->of(*region).finish_restoring();
      }
    } catch (...) {
      for (Stopped& one : stopped) {
        for (const RegionId id : ids) {
          if (Backup* const backup = one.backups->find(id)) backup->abandon_restoring();
          one.suspension.undo_refill(id);
        }
        one.suspension.release_idle();
      }
      throw;
    }
    for (Region* region : regions) {
      for (Stopped& one : stopped) {
        one.suspension.resume(region->id);
        if (!retain.value_or(region->settings.retain)) one.backups->clear(region->id);
      }
      region->paused = false;
    }
  });
}

Bytes Regions::room_to_resume(Heap& heap, std::span<const std::string> tags) {
  const std::scoped_lock lock{mutex_};
  std::vector<RegionId> ids;
  for (const Region* region : select(tags, true, "resume")) ids.push_back(region->id);
  return Suspension{heap}.room_needed(ids);
}

void Regions::drop_retained() {
  const std::scoped_lock lock{mutex_};
  std::vector<Suspension> suspensions;
  for (Heap* heap : heaps_()) {
    if (suspensions.emplace_back(*heap).capturing()) return;
  }
  for (const auto& [heap, backups] : backups_) {
    for (const Region& region : regions_) {
      if (!region.paused) backups->clear(region.id);
    }
  }
  janitor::settle();
}

void Regions::set_backup_folder(std::string folder) {
  const std::scoped_lock lock{mutex_};
  backup_folder_ = std::move(folder);
}

std::string Regions::backup_folder() const {
  if (!backup_folder_.empty()) return backup_folder_;
  for (const char* name : {"PAGEWELL_BACKUP_DIR", "TMPDIR"}) {
    if (std::string folder = environment_variable(name); !folder.empty()) return folder;
  }
  return "/var/tmp";  // /tmp is often in memory.
}

std::map<std::string, TagStats> Regions::stats(Heap* heap) const {
  const std::scoped_lock lock{mutex_};
  std::map<std::string, TagStats> tags;
  for (const Region& region : regions_) tags[region.settings.tag].paused = region.paused;
  if (heap == nullptr) return tags;
  for (const auto& [id, region] : heap->region_stats()) {
    TagStats& tag = tags[regions_.at(number_of(id) - 1).settings.tag];
    tag.live_bytes += region.live_bytes;
    tag.held_bytes += region.held_bytes;
    tag.paused_bytes += region.paused_bytes;
  }
  if (const auto backups = backups_.find(heap); backups != backups_.end()) {
    const Suspension suspension{*heap};
    for (const Region& region : regions_) {
      if (const Backup* backup = backups->second->find(region.id))
        tags[region.settings.tag].backup_bytes += backup->size();
    }
  }
  return tags;
}

const Region* Regions::region_at(Heap& heap, Address address) const {
  const std::scoped_lock lock{mutex_};
  const auto place = Suspension{heap}.locate(address);
  return place && place->first != RegionId{} ? &regions_.at(number_of(place->first) - 1) : nullptr;
}

std::optional<HostView> Regions::view_backup(Heap& heap, Range range) {
  const std::scoped_lock lock{mutex_};
  const Suspension suspension{heap};
  if (suspension.capturing())
    throw Error{Code::wrong_state, "cannot view a backup during a graph capture. End it first."};
  const auto place = suspension.locate(range.start);
  const auto backups = backups_.find(&heap);
  Backup* const backup = place && backups != backups_.end() ? backups->second->find(place->first) : nullptr;
  return backup != nullptr ? backup->view(place->second, range.size) : std::nullopt;
}

}  // namespace pagewell
