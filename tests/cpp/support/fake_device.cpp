#include "support/fake_device.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <optional>

namespace pagewell::testing {
namespace {

constexpr Range reservable{Address{1ULL << 48U}, Bytes{1ULL << 56U}};
constexpr Range for_sources{Address{1ULL << 44U}, Bytes{1ULL << 44U}};

/// The lowest free addresses, so that ranges touch one another and come back after use, as real ones do.
template <class Taken, class SizeOf>
std::optional<Address> first_fit(Range space, Bytes size, const Taken& taken, const SizeOf& size_of) {
  Address start = space.start;
  for (auto next = taken.lower_bound(start); next != taken.end() && next->first - start < size; ++next) {
    start = next->first + size_of(next->second);
  }
  return size <= excess(space.size, start - space.start) ? std::optional{start} : std::nullopt;
}

/// The last entry that starts at or before `address`.
template <class Map>
auto at_or_before(Map& map, Address address) {
  const auto next = map.upper_bound(address);
  return next == map.begin() ? map.end() : std::prev(next);
}

}  // namespace

// Each call checks its arguments before it takes its turn to fail, so an injected fault never hides a violation.
class FakeDevice::FakeDriver final : public Driver {
 public:
  explicit FakeDriver(FakeDevice& device) : device_{device}, machine_{device.machine_} {}

  [[nodiscard]] std::string name() const override { return concat("fake:", device_.index_); }
  [[nodiscard]] Capabilities capabilities() const override { return device_.capabilities_; }
  Copier& copier() override { return *copier_; }
  Door* safe_point() override { return device_.gate_ ? &*device_.gate_ : nullptr; }
  UseTable* uses() override { return device_.gate_ ? &device_.gate_->uses : nullptr; }

  DeviceMemory memory() override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.count_call(false);
    return {.free = excess(device_.total_, device_.page_bytes_ + device_.source_bytes_), .total = device_.total_};
  }

  Address reserve(Bytes size) override {
    machine_.yield_to_interruption();
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(size != 0_B && size % capabilities().large_page == 0_B, "reserve: not whole large pages: ", size);
    machine_.require(size <= capabilities().largest_reservation, "reserve: over the largest reservation: ", size);
    machine_.count_call(true);
    const auto start = first_fit(reservable, size, device_.reservations_, [](Bytes taken) { return taken; });
    if (!start) throw Error{Code::out_of_memory, "no addresses left"};
    device_.reservations_.emplace(*start, size);
    return *start;
  }

  void unreserve(Range reservation) override {
    const std::scoped_lock lock{machine_.mutex_};
    const auto found = device_.reservations_.find(reservation.start);
    machine_.require(found != device_.reservations_.end() && found->second == reservation.size,
                     "unreserve: not exactly one reservation at ", reservation.start);
    machine_.require(unmapped(reservation), "unreserve: still mapped at ", reservation.start);
    machine_.count_call(false);
    device_.reservations_.erase(found);
  }

  PageHandle create(Bytes size) override { return create_page(size, false); }
  PageHandle create_on_host(Bytes size) override { return create_page(size, true); }

  void release(PageHandle handle) override {
    machine_.yield_to_interruption();
    const std::scoped_lock lock{machine_.mutex_};
    const Page released = page(handle);
    machine_.require(released.mappings == 0, "release: the page is still mapped");
    machine_.count_call(false);
    device_.uses_.erase(released.physical);
    if (!released.on_host) device_.page_bytes_ -= released.physical.size;
    device_.pages_.erase(handle);
  }

  void map(Address start, Bytes page_size, std::span<const PageHandle> pages) override {
    machine_.yield_to_interruption();
    const std::scoped_lock lock{machine_.mutex_};
    const Range range{start, page_size * pages.size()};
    machine_.require(range.size != 0_B, "map: empty range");
    machine_.require(raw(start) % raw(std::min(page_size, capabilities().large_page)) == 0, "map: misaligned at ",
                     start);
    machine_.require(in_one_reservation(range), "map: not inside one reservation at ", start);
    machine_.require(unmapped(range), "map: already mapped at ", start);
    std::set<PageHandle> seen;
    for (const PageHandle handle : pages) {
      machine_.require(page(handle).physical.size == page_size, "map: a page is not ", page_size, " long");
      machine_.require(capabilities().aliasing || (page(handle).mappings == 0 && seen.insert(handle).second),
                       "map: a second mapping without aliasing at ", start);
    }
    machine_.count_call(true);
    for (const PageHandle handle : pages) {
      ++page(handle).mappings;
      device_.mappings_[start] = {
          .physical = page(handle).physical, .page = handle, .peers = device_.peers_, .uses = {}};
      start = start + page_size;
    }
  }

  void unmap(Range range) override {
    machine_.yield_to_interruption();
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(in_one_reservation(range), "unmap: not inside one reservation at ", range.start);
    const auto starts = device_.whole_mappings("unmap", range);
    machine_.require(!device_.copying(range, true), "unmap: unfinished copy at ", range.start);
    for (const Address start : starts) {
      machine_.require(machine_.timeline_.known(device_.mappings_.at(start).uses), "unmap: unfinished work at ", start);
    }
    machine_.count_call(false);
    for (const Address start : starts) {
      Page& behind = page(device_.mappings_.at(start).page);
      if (--behind.mappings == 0 && !(behind.on_host && device_.capabilities_.aliasing))
        device_.contents_.erase(behind.physical);
      device_.mappings_.erase(start);
    }
  }

  void grant(int peer, std::span<const Range> mapped) override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(peer >= 0, "grant: no device number ", peer);
    std::vector<Address> starts;
    for (const Range range : mapped) {
      machine_.require(in_one_reservation(range), "grant: not inside one reservation at ", range.start);
      std::ranges::copy(device_.whole_mappings("grant", range), std::back_inserter(starts));
    }
    machine_.count_call(true);
    for (const Address start : starts) device_.mappings_.at(start).peers.insert(peer);
    device_.peers_.insert(peer);
  }

  Event create_event() override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.count_call(true);
    return device_.events_.try_emplace(Event{device_.next_handle_++}).first->first;
  }

  void destroy_event(Event event) override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(device_.events_.contains(event), "destroy_event: unknown event");
    machine_.count_call(false);
    device_.events_.erase(event);
  }

  void record(Event event, Stream stream) override {
    const std::scoped_lock lock{machine_.mutex_};
    Clock& work = usable("record", event);
    const Clock& queued = eager_queue(stream).clock;
    machine_.require(stream != Stream{} || !machine_.timeline_.has_blocking_streams(device_.index_),
                     "record: it makes the blocking streams wait for each other");
    machine_.count_call(false);
    work = queued;
  }

  void record_all(Event event) override {
    const std::scoped_lock lock{machine_.mutex_};
    Clock& work = usable("record_all", event);
    machine_.require(!machine_.timeline_.capturing(device_.index_), "record_all: it breaks a capture");
    machine_.require(!machine_.has_room_, "record_all: an event on the whole device, with room to grow");
    machine_.count_call(false);
    work = machine_.timeline_.all_work(device_.index_);
  }

  bool finished(Event event) override {
    const std::scoped_lock lock{machine_.mutex_};
    const Clock& work = usable("finished", event);
    machine_.count_call(false);
    return machine_.timeline_.query(work);
  }

  void wait_on_host(Event event) override {
    const std::scoped_lock lock{machine_.mutex_};
    const Clock& work = usable("wait_on_host", event);
    machine_.require(!machine_.has_room_, "wait_on_host: a wait with room to grow");
    machine_.require(!machine_.timeline_.stalled(work), "wait_on_host: deadlock");
    machine_.count_call(false);
    machine_.timeline_.wait(work);
  }

  bool capturing(Stream stream) override {
    const std::scoped_lock lock{machine_.mutex_};
    const bool capturing = device_.existing_queue({device_.index_, stream}).capturing;
    machine_.count_call(false);
    return capturing;
  }

  bool idle(Stream stream) override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(!machine_.events_forbidden_, "idle: query during a capture");
    const Clock& queued = eager_queue(stream).clock;
    machine_.count_call(false);
    return machine_.timeline_.query(queued);
  }

  StreamIdentity identify(Stream stream) override {
    const std::scoped_lock lock{machine_.mutex_};
    const Timeline::Queue& queue = eager_queue(stream);
    machine_.count_call(false);
    return {.serial = queue.number, .blocking = queue.blocking};
  }

 private:
  PageHandle create_page(Bytes size, bool on_host) {
    machine_.yield_to_interruption();
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(
        size == capabilities().small_page || size == capabilities().large_page || size == capabilities().largest_page(),
        "create: not a page size: ", size);
    machine_.require(!on_host || capabilities().host_pages, "create: the device has no host pages");
    machine_.count_call(true);
    if (!on_host && !device_.has_room(size)) throw Error{Code::out_of_memory, name(), " is full"};
    const PageHandle page{device_.next_handle_++};
    device_.pages_.emplace(page, Page{.physical = device_.take_physical(size), .on_host = on_host});
    if (!on_host) device_.page_bytes_ += size;
    return page;
  }

  Page& page(PageHandle handle) {
    machine_.require(device_.pages_.contains(handle), "unknown page ", raw(handle));
    return device_.pages_.at(handle);
  }

  Clock& usable(const char* call, Event event) {
    machine_.require(!machine_.events_forbidden_, call, ": event call during a capture");
    machine_.require(device_.events_.contains(event), call, ": unknown event");
    return device_.events_.at(event);
  }

  Timeline::Queue& eager_queue(Stream stream) {
    Timeline::Queue& queue = device_.existing_queue({device_.index_, stream});
    if (queue.capturing) throw Error{Code::wrong_state, "the stream is capturing"};
    return queue;
  }

  [[nodiscard]] bool in_one_reservation(Range range) const {
    const auto found = at_or_before(device_.reservations_, range.start);
    return found != device_.reservations_.end() && range.end() <= found->first + found->second;
  }

  [[nodiscard]] bool unmapped(Range range) const {
    const auto last = at_or_before(device_.mappings_, Address{raw(range.end()) - 1});
    return last == device_.mappings_.end() || last->first + last->second.physical.size <= range.start;
  }

  FakeDevice& device_;
  FakeMachine& machine_;
  std::unique_ptr<Copier> copier_ = device_.open_copier();
};

class FakeDevice::FakeSource final : public SegmentSource {
 public:
  explicit FakeSource(FakeDevice& device) : device_{device}, machine_{device.machine_} {}

  Address allocate(Bytes size, Stream /*stream*/) override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(size != 0_B, "source: empty segment");
    if (!device_.has_room(size) || !attempt([&] { machine_.count_call(true); })) return Address{};
    const auto start = first_fit(for_sources, size, device_.mappings_, [&](const Mapping& taken) {
      return round_up(taken.physical.size, device_.capabilities_.alignment);
    });
    if (!start) return Address{};
    device_.mappings_[*start].physical = device_.take_physical(size);
    device_.source_bytes_ += size;
    ++device_.source_segments_;
    segments_.emplace(*start, size);
    return *start;
  }

  void free(Range segment) override {
    const std::scoped_lock lock{machine_.mutex_};
    machine_.require(segments_.erase({segment.start, segment.size}) == 1, "source: not its segment at ", segment.start);
    machine_.require_no_lock("a source");
    machine_.require(!machine_.events_forbidden_, "source: freed during a capture");
    machine_.require(machine_.timeline_.known(device_.mappings_.at(segment.start).uses), "source: unfinished work at ",
                     segment.start);
    device_.mappings_.erase(segment.start);
    device_.source_bytes_ -= segment.size;
    --device_.source_segments_;
  }

 private:
  FakeDevice& device_;
  FakeMachine& machine_;
  std::set<std::pair<Address, Bytes>> segments_;
};

std::unique_ptr<Driver> FakeDevice::open_driver() { return std::make_unique<FakeDriver>(*this); }

std::shared_ptr<SegmentSource> FakeDevice::open_source() { return std::make_shared<FakeSource>(*this); }

Clock FakeDevice::write(FakeStream stream, Range range, Tag tag) {
  const std::scoped_lock lock{machine_.mutex_};
  Clock work = touch(stream, range);
  for (const Range bytes : translate(range)) {
    machine_.require(uses_.measure(bytes, [&](const Uses& uses) { return !work.includes(uses.all); }) == 0_B,
                     "race: stream ", raw(stream.handle), " writes ", range.start, " with no order after another use");
    uses_.assign(bytes, {.write = work, .all = work});
    contents_.assign(bytes, tag);
  }
  return work;
}

Clock FakeDevice::read(FakeStream stream, Range range, Tag tag) {
  const std::scoped_lock lock{machine_.mutex_};
  Clock work = touch(stream, range);
  machine_.require(has_contents(range, tag), "wrong contents at ", range.start);
  for (const Range bytes : translate(range)) {
    uses_.update(bytes, [&](Uses& uses) {
      machine_.require(work.includes(uses.write), "race: stream ", raw(stream.handle), " reads ", range.start,
                       " with no order after the write");
      uses.all.join(work);
    });
  }
  return work;
}

bool FakeDevice::holds(Range range, Tag tag) const {
  const std::scoped_lock lock{machine_.mutex_};
  return has_contents(range, tag);
}

std::vector<Range> FakeDevice::physical(Range range) const {
  const std::scoped_lock lock{machine_.mutex_};
  return translate(range);
}

std::vector<MappedPage> FakeDevice::pages_under(Range range) const {
  const std::scoped_lock lock{machine_.mutex_};
  std::vector<MappedPage> pages;
  for (auto at = mappings_.lower_bound(range.start); at != mappings_.lower_bound(range.end()); ++at) {
    if (at->second.page != PageHandle{}) pages.push_back({{at->first, at->second.physical.size}, at->second.page});
  }
  return pages;
}

bool FakeDevice::Gate::shut() noexcept {
  if (is_shut.exchange(true)) return false;
  ++stops;
  const std::scoped_lock lock{device.machine_.mutex_};
  for (int index = 0; drains && index < 2; ++index)
    device.machine_.timeline_.finish(device.machine_.timeline_.all_work(index));
  return true;
}

bool FakeDevice::name(std::span<const Address> addresses, bool tiled) {
  if (!gate_) return false;
  gate_->uses.begin_call();
  if (tiled) gate_->uses.note_tiled();
  return std::ranges::count_if(addresses, [this](Address address) { return gate_->uses.note(address); }) != 0;
}

void FakeDevice::finish_all() {
  const std::scoped_lock lock{machine_.mutex_};
  machine_.timeline_.finish(machine_.timeline_.all_work(index_));
}

FakeDevice::Usage FakeDevice::usage() const {
  const std::scoped_lock lock{machine_.mutex_};
  Usage usage{.page_bytes = page_bytes_,
              .source_bytes = source_bytes_,
              .pieces = source_segments_,
              .mappings = mappings_.size() - source_segments_,
              .reservations = reservations_.size(),
              .events = events_.size(),
              .pins = pins_.size(),
              .queued_copies = copies_.size()};
  for (const auto& [start, size] : reservations_) usage.address_bytes += size;
  for (const auto& [handle, page] : pages_) {
    if (page.on_host) {
      usage.host_bytes += page.physical.size;
      if (page.mappings != 0) usage.mapped_host_bytes += page.physical.size;
    } else {
      ++usage.pieces;
      if (page.mappings == 0) usage.unmapped_bytes += page.physical.size;
    }
  }
  return usage;
}

Bytes FakeDevice::on_host(Range range) const {
  const std::scoped_lock lock{machine_.mutex_};
  Bytes sum{};
  Address next = range.start;
  for (const Range bytes : translate(range)) {
    const PageHandle page = at_or_before(mappings_, std::exchange(next, next + bytes.size))->second.page;
    if (page != PageHandle{} && pages_.at(page).on_host) sum += bytes.size;
  }
  return sum;
}

Bytes FakeDevice::copied_out() const {
  const std::scoped_lock lock{machine_.mutex_};
  return copied_out_;
}

std::vector<Address> FakeDevice::whole_mappings(const char* call, Range range) {
  std::vector<Address> starts;
  Address next = range.start;
  for (; next < range.end() && mappings_.contains(next); next = next + mappings_.at(next).physical.size) {
    starts.push_back(next);
  }
  machine_.require(!starts.empty() && next == range.end(), call, ": not whole, adjacent mappings at ", range.start);
  return starts;
}

bool FakeDevice::copying(Range range, bool or_glimpsing) const {
  return std::ranges::any_of(copies_, [&](const Copy& copy) {
    return overlap(copy.device, range) || (overlap(copy.source, range) && (or_glimpsing || !copy.glimpse));
  });
}

std::vector<Range> FakeDevice::translate(Range range) const {
  std::vector<Range> parts;
  Address next = range.start;
  for (auto mapping = at_or_before(mappings_, next); next < range.end() && mapping != mappings_.end(); ++mapping) {
    const Range mapped{mapping->first, mapping->second.physical.size};
    if (!mapped.contains(next)) break;
    const Address end = std::min(mapped.end(), range.end());
    parts.push_back({mapping->second.physical.start + (next - mapped.start), end - next});
    next = end;
  }
  return parts;
}

bool FakeDevice::has_contents(Range range, Tag tag) const {
  Bytes found{};
  for (const Range bytes : translate(range)) found += contents_.is(bytes, tag) ? bytes.size : 0_B;
  return found == range.size;
}

Clock FakeDevice::touch(FakeStream stream, Range range) {
  machine_.require(!existing_queue(stream).capturing, "work on a capturing stream belongs in its graph");
  machine_.require(!gate_ || !gate_->is_shut, "work passed a shut door");
  machine_.require(!copying(range, false), "race: work on ", range.start, " under an unfinished copy");
  Clock work = machine_.timeline_.push(stream);
  if (!capabilities_.asynchronous) machine_.timeline_.wait(work);
  for (Address next = range.start; next < range.end();) {
    const auto found = at_or_before(mappings_, next);
    machine_.require(found != mappings_.end() && next < found->first + found->second.physical.size,
                     "use of an unmapped address: ", next);
    Mapping& mapping = found->second;
    machine_.require(stream.device == index_ || mapping.page == PageHandle{} || mapping.peers.contains(stream.device),
                     "use by a peer with no grant: ", next);
    mapping.uses.join(work);
    next = found->first + mapping.physical.size;
  }
  return work;
}

Timeline::Queue& FakeDevice::existing_queue(FakeStream stream) {
  Timeline::Queue& queue = machine_.timeline_.queue(stream);
  machine_.require(!queue.destroyed, "use of a destroyed stream: ", raw(stream.handle));
  return queue;
}

bool FakeDevice::has_room(Bytes size) const {
  return capabilities_.overcommits || size <= excess(total_, page_bytes_ + source_bytes_);
}

Range FakeDevice::take_physical(Bytes size) { return {std::exchange(next_physical_, next_physical_ + size), size}; }

}  // namespace pagewell::testing
