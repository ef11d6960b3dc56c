// Pages go through a few pinned buffers, one a worker, into one file.
#include <map>
#include <utility>

#include "base/parallel.h"
#include "move/backup_file.h"
#include "move/janitor.h"
#include "move/staging.h"
#include "move/store.h"

namespace pagewell {
namespace {

class DiskStore final : public Store {
 public:
  DiskStore(Driver& driver, std::function<std::string()> folder, Heirs heirs)
      : driver_{&driver}, folder_{std::move(folder)}, heirs_{heirs} {}

  [[nodiscard]] bool exposed_to_damage() const override { return true; }
  [[nodiscard]] bool writable() const override { return !file_ || !file_->shared_by_fork(); }

  void write(std::span<const LivePage> pages, const std::function<void()>& /*meanwhile*/) override {
    if (pages.empty()) return;
    make_room(pages);
    const Staging staging{*driver_, pages.size()};
    in_parallel(pages.size(), [&](std::size_t worker, std::size_t index) {
      const LivePage& page = pages[index];
      const Range buffer = staging.of(worker, page.range.size);
      driver_->copier().copy_to_host(buffer.start, page.range);
      driver_->copier().finish();
      file_->write(places_.at(page.id).offset, buffer);
    });
  }

  /// The disk is so much slower than mapping that there is nothing to gain from starting early.
  void read(std::span<const LivePage> pages) override { to_read_.insert(to_read_.end(), pages.begin(), pages.end()); }
  void abandon_reading() noexcept override { to_read_.clear(); }

  void finish_reading() override {
    std::vector<LivePage> pages = std::exchange(to_read_, {});
    if (pages.empty()) return;
    std::ranges::sort(pages, {}, [this](const LivePage& page) { return places_.at(page.id).offset; });
    // A page is a deep queue to the disk by itself. One is read at a time, in order, while the one before is copied.
    constexpr std::size_t readers = 2;
    const Staging staging{*driver_, std::min(pages.size(), readers)};
    std::mutex reading;
    const auto bring = [&](std::size_t worker, std::size_t index) {
      const LivePage& page = pages[index];
      const Range buffer = staging.of(worker, page.range.size);
      std::unique_lock turn{reading};
      file_->read(places_.at(page.id).offset, buffer);
      turn.unlock();
      driver_->copier().copy_from_host(page.range, buffer.start);
      driver_->copier().finish();
    };
    in_parallel(pages.size(), bring, readers);
  }

  void drop(SlotId slot) noexcept override {
    if (const auto place = places_.extract(slot)) {
      file_->deallocate(place.mapped().offset, place.mapped().size);
      attempt([&] { vacant_.emplace(place.mapped().size, place.mapped().offset); });
    }
    if (places_.empty()) clear();
  }

  void clear() noexcept override {
    // Closing frees every block of the file, which takes a while.
    if (file_) attempt([this] { janitor::add([file = std::shared_ptr{std::move(file_)}] { return true; }); });
    places_.clear();
    vacant_.clear();
    end_ = 0_B;
  }

 private:
  struct FileRange {
    Bytes offset;
    Bytes size;
  };

  void make_room(std::span<const LivePage> pages) {
    if (!file_) file_ = std::make_unique<BackupFile>(folder_(), heirs_ == Heirs::forked_children);
    const Bytes old_end = end_;
    for (const LivePage& page : pages) {
      if (places_.contains(page.id)) continue;
      const Bytes size = page.range.size;
      if (const auto vacant = vacant_.extract(size)) {
        places_[page.id] = {.offset = vacant.mapped(), .size = size};
        file_->allocate(vacant.mapped(), size);
      } else {
        places_[page.id] = {.offset = std::exchange(end_, end_ + size), .size = size};
      }
    }
    if (end_ != old_end) file_->allocate(old_end, end_ - old_end);
  }

  Driver* driver_;
  std::function<std::string()> folder_;
  Heirs heirs_;
  std::unique_ptr<BackupFile> file_;
  std::map<SlotId, FileRange> places_;
  std::multimap<Bytes, Bytes> vacant_;  // Sizes, and offsets that dropped pages left.
  Bytes end_{};
  std::vector<LivePage> to_read_;
};

}  // namespace

std::unique_ptr<Store> make_disk_store(Driver& driver, std::function<std::string()> folder, Heirs heirs) {
  return std::make_unique<DiskStore>(driver, std::move(folder), heirs);
}

}  // namespace pagewell
