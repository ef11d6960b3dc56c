#include "pages/fences.h"

#include <limits>

#include "base/finally.h"

namespace pagewell {
namespace {

/// Asking a stream takes a microsecond or two, PyTorch has 129 of them, and a tick comes with 50 or more of mapping.
constexpr std::size_t streams_per_tick = 4;

}  // namespace

Fences::Fences(Driver& driver, Captures& captures)
    : asynchronous_{driver.capabilities().asynchronous},
      record_all_waits_{driver.capabilities().record_all_waits},
      captures_{&captures},
      passed_{asynchronous_ ? 0 : std::numeric_limits<Epoch>::max()} {
  const MutexLock lock{mutex_};
  device_of(driver);
}

// Knowing streams

Fences::KnownDevice& Fences::device_of(Driver& owner) {
  const auto found = std::ranges::find(devices_, &owner, &KnownDevice::driver);
  if (found != devices_.end()) return *found;
  KnownDevice& device = devices_.emplace_back(owner, event_calls_);
  stream_of(device, {});
  return device;
}

Fences::KnownStream& Fences::stream_of(KnownDevice& device, StreamRef stream) {
  const auto [at, added] = device.streams.try_emplace(stream.handle, *device.driver, stream.handle, event_calls_);
  KnownStream& known = at->second;
  if (added && device.watch != nullptr) known.watched = device.watch->follow(stream.handle);
  // One handle may come both ways, as when a program wraps one of PyTorch's streams as an external one.
  known.external = stream.external && !known.watched && (added || known.external);
  known.owes_mark = known.owes_mark && known.external;
  return known;
}

void Fences::list_streams(KnownDevice& device) {
  for (auto list = device.listers.begin(); list != device.listers.end();) {
    const std::vector<Stream> handles = (*list)();
    // They come from one library, so a watch that has seen one being made sees all.
    if (device.watch != nullptr && !handles.empty() && device.watch->follow(handles.front())) {
      list = device.listers.erase(list);
      continue;
    }
    for (const Stream handle : handles) stream_of(device, {.handle = handle});
    ++list;
  }
  if (device.watch == nullptr) return;
  for (const auto [handle, blocking] : device.watch->used_streams()) {
    KnownStream& stream = stream_of(device, {.handle = handle});
    stream.watched = true;  // It may have begun to end since it was listed.
    stream.blocking = blocking;
  }
}

void Fences::end_stream(Driver& owner, Stream handle) noexcept {
  const MutexLock lock{mutex_};
  const auto device = std::ranges::find(devices_, &owner, &KnownDevice::driver);
  if (device == devices_.end()) return;
  poll_ended(*device);
  const Epoch epoch = now_++;
  const bool followed = attempt([&]() PAGEWELL_REQUIRES(mutex_) {
    KnownStream& stream = stream_of(*device, {.handle = handle});
    if (stream.timeline.finish_if_idle(epoch)) return;
    stream.blocking = owner.identify(handle).blocking;
    stream.timeline.mark(epoch);
    device->ended.insert(device->streams.extract(handle));
  });
  if (!followed) device->lost = epoch;
  device->streams.erase(handle);
}

void Fences::poll_ended(KnownDevice& device) noexcept {
  for (auto& entry : device.ended) attempt([&] { entry.second.timeline.poll(); });
  std::erase_if(device.ended,
                [](const auto& entry) { return entry.second.timeline.finished() == entry.second.timeline.marked(); });
}

Fences::Holds Fences::hold_captures_off() {
  std::vector<Captures*> of_peers;
  {
    const MutexLock lock{mutex_};
    of_peers = peer_captures_;
  }
  Holds holds{.own = captures_->hold(), .peers = {}};
  for (Captures* captures : of_peers) holds.peers.push_back(captures->hold());
  return holds;
}

void Fences::add_streams(Driver& owner, Captures& captures, StreamLister list) {
  const MutexLock lock{mutex_};
  if (&captures != captures_ && std::ranges::count(peer_captures_, &captures) == 0) peer_captures_.push_back(&captures);
  device_of(owner).listers.push_back(std::move(list));
}

void Fences::note(const StreamUse& use) {
  if (!asynchronous_) return;
  const Stream handle = use.stream.handle;
  {
    const MutexLock lock{mutex_};
    KnownDevice& device = device_of(*use.owner);
    const bool first = !device.streams.contains(handle);
    KnownStream& stream = stream_of(device, use.stream);
    // It cannot be identified while it captures, so a later call may be the first that can.
    if (stream.external && !stream.identity) {
      const Epoch lost = device.lost;
      attempt([&]() PAGEWELL_REQUIRES(mutex_) { identify(device, handle, stream); });
      if (first) device.lost = lost;  // No earlier stream has had the handle, as far as the heap knows.
    }
    if (!stream.owes_mark) return;
  }
  if (const Holds hold = hold_captures_off()) {
    const MutexLock lock{mutex_};
    mark(device_of(*use.owner), handle, now_++);
  }
}

/// A new stream can get the handle of a destroyed one, whose work may still be running.
void Fences::identify(KnownDevice& device, Stream handle, KnownStream& stream) {
  const StreamIdentity now = device.driver->identify(handle);
  if (!stream.identity || stream.identity->serial != now.serial) device.lost = now_;
  stream.identity = now;
  device.has_blocking_streams = device.has_blocking_streams || now.blocking;
}

// Ending epochs

/// A stream that is capturing refuses, and stays behind.
void Fences::mark(KnownDevice& device, Stream handle, Epoch epoch) noexcept {
  attempt([&]() PAGEWELL_REQUIRES(mutex_) {
    KnownStream& stream = device.streams.at(handle);
    if (stream.external) identify(device, handle, stream);
    if (!stream.timeline.finish_if_idle(epoch)) {
      handle == Stream{} ? mark_default_stream(device, epoch) : stream.timeline.mark(epoch);
    }
    stream.owes_mark = false;
  });
}

/// An event there would make later work on the blocking streams wait for what any of them has queued.
void Fences::mark_default_stream(KnownDevice& device, Epoch epoch) {
  const auto unidentified = [](const auto& entry) { return entry.second.external && !entry.second.identity; };
  const auto blocking = [](const auto& entry) { return entry.second.blocking; };
  if (device.has_blocking_streams || std::ranges::any_of(device.streams, unidentified) ||
      std::ranges::any_of(device.ended, blocking) || device.whole.marked() >= epoch) {
    return;
  }
  Timeline& timeline = device.streams.at(Stream{}).timeline;
  if (std::ranges::none_of(device.streams, blocking)) {
    timeline.mark(epoch);
    return;
  }
  device.watch->while_quiet([&] {
    const auto busy = [&](const Watch::UsedStream& one) { return one.blocking && !device.driver->idle(one.handle); };
    if (std::ranges::none_of(device.watch->used_streams(), busy)) timeline.mark(epoch);
  });
}

void Fences::end_epoch(std::optional<Stream> caller) {
  const Epoch epoch = now_++;
  for (KnownDevice& device : devices_) {
    list_streams(device);  // After the epoch's end, so that no stream with work in it is missed.
    if (device.watch != nullptr) {
      // The watch holds every capture off, so an event on the whole device breaks none.
      const std::uint64_t unlisted = device.watch->unlisted_work();
      if (std::exchange(device.unlisted_work, unlisted) != unlisted) {
        device.lost = epoch;
        attempt([&] { device.whole.mark(epoch); });
      }
    }
    for (auto& [handle, stream] : device.streams) {
      if (!stream.external || (handle == caller && &device == &devices_.front())) {
        mark(device, handle, epoch);
      } else {
        stream.owes_mark = true;
      }
    }
  }
  fenced_ = epoch;
}

/// Whether an earlier epoch still waits for an external stream, so that ending another would be of no use.
bool Fences::held_up() const {
  return std::ranges::any_of(devices_, [](const KnownDevice& device) {
    return device.lost > device.whole.finished() ||
           std::ranges::any_of(device.streams, [](const auto& entry) { return entry.second.owes_mark; });
  });
}

void Fences::step(std::optional<Stream> caller, bool urgent) {
  if (!asynchronous_) return;
  const Holds hold = hold_captures_off();
  if (!hold) return;
  const MutexLock lock{mutex_};
  poll();
  std::size_t streams = 0;
  for (const KnownDevice& device : devices_) streams += device.streams.size();
  credit_ += streams_per_tick;
  if ((urgent || credit_ >= streams) && !held_up()) {
    credit_ = 0;
    end_epoch(caller);
    if (urgent) poll();  // A driver that cannot tell an idle stream may have finished its events at once.
  }
  update_passed();
}

Epoch Fences::follow(const StreamUse& use, Epoch epoch, Occasion occasion) {
  const Holds hold = hold_captures_off();
  const MutexLock lock{mutex_};
  KnownDevice& device = device_of(*use.owner);
  // The use may be of a stream that has ended since, whether or not a new one has its handle.
  Epoch of_ended = std::numeric_limits<Epoch>::max();
  if (use.stream.external && device.watch != nullptr) {
    if (hold) poll_ended(device);
    for (auto [at, end] = device.ended.equal_range(use.stream.handle); at != end; ++at) {
      of_ended = std::min(of_ended, at->second.timeline.finished());
    }
    if (!device.streams.contains(use.stream.handle)) {
      const bool lost = device.lost > device.whole.finished();
      return std::max(lost ? 0 : std::min(of_ended, epoch), device.whole.finished());
    }
  }
  KnownStream& stream = stream_of(device, use.stream);
  const bool spares_device = use.stream.beside_captures || record_all_waits_;
  const bool by_stream = !stream.external || (spares_device && device.lost <= device.whole.finished());
  Timeline& timeline = by_stream ? stream.timeline : device.whole;
  if (hold && device.whole.finished() < epoch) {
    attempt([&]() PAGEWELL_REQUIRES(mutex_) {
      timeline.poll();
      if (timeline.marked() >= epoch) return;
      if (by_stream && stream.external) {
        stream.owes_mark = true;
        return;
      }
      if (!by_stream && (occasion != Occasion::free || any_stream_captures({}))) return;
      const Epoch ended = now_++;
      if (!timeline.finish_if_idle(ended)) timeline.mark(ended);
    });
  }
  return std::max(std::min(timeline.finished(), of_ended), device.whole.finished());
}

void Fences::poll() noexcept {
  for (KnownDevice& device : devices_) {
    attempt([&] { device.whole.poll(); });
    for (auto& entry : device.streams) attempt([&] { entry.second.timeline.poll(); });
    poll_ended(device);
  }
}

void Fences::update_passed() noexcept {
  Epoch everywhere = fenced_;
  for (KnownDevice& device : devices_) {
    Epoch by_streams = device.lost > device.whole.finished() ? 0 : everywhere;
    for (const auto& [handle, stream] : device.streams) by_streams = std::min(by_streams, stream.timeline.finished());
    for (const auto& [handle, stream] : device.ended) by_streams = std::min(by_streams, stream.timeline.finished());
    everywhere = std::min(everywhere, std::max(by_streams, device.whole.finished()));
  }
  if (everywhere > passed_) passed_ = everywhere;
}

// Whole devices

bool Fences::any_stream_captures(std::optional<Stream> caller) {
  for (KnownDevice& device : devices_) {
    list_streams(device);
    for (const auto& [handle, stream] : device.streams) {
      const bool alive = !stream.external || (handle == caller && &device == &devices_.front());
      if (alive && device.driver->capturing(handle)) return true;
    }
  }
  return false;
}

bool Fences::can_wait(std::optional<Stream> caller) {
  const Holds hold = hold_captures_off();
  const MutexLock lock{mutex_};
  return hold && (!asynchronous_ || !any_stream_captures(caller));
}

std::optional<Epoch> Fences::mark_devices() {
  const Holds hold = hold_captures_off();
  if (!hold) return std::nullopt;
  if (!asynchronous_) return now();
  const MutexLock lock{mutex_};
  if (any_stream_captures({})) return std::nullopt;
  const Epoch epoch = now_++;
  for (KnownDevice& device : devices_) device.whole.mark(epoch);
  fenced_ = epoch;
  return epoch;
}

void Fences::cover_external_streams() {
  if (record_all_waits_) return;
  {
    const MutexLock lock{mutex_};
    const Timeline& whole = devices_.front().whole;
    if (!held_up() || whole.marked() > whole.finished()) return;
  }
  attempt([this] {
    if (const std::optional<Epoch> epoch = mark_devices()) devices_finished(*epoch);
  });
}

bool Fences::devices_finished(Epoch epoch) {
  const Holds hold = hold_captures_off();
  if (!hold || !asynchronous_) return static_cast<bool>(hold);
  const MutexLock lock{mutex_};
  for (KnownDevice& device : devices_) {
    device.whole.poll();
    // A device that was first seen since has no such event.
    if (device.whole.finished() < epoch && device.whole.marked() >= epoch) return false;
  }
  if (epoch > passed_) passed_ = epoch;
  return true;
}

void Fences::note_no_work() {
  const MutexLock lock{mutex_};
  fenced_ = now_++;
  if (fenced_ > passed_) passed_ = fenced_;
}

bool Fences::wait(std::optional<Stream> caller) {
  // The events are this call's own, since other threads go on using the timelines meanwhile.
  std::vector<std::pair<Driver*, Event>> events;
  const Finally give_back{[&] {
    const MutexLock lock{mutex_};
    for (const auto& lent : events)
      attempt([&]() PAGEWELL_REQUIRES(mutex_) { device_of(*lent.first).whole.take_back(lent.second); });
  }};
  Epoch epoch = 0;
  {
    const Holds hold = hold_captures_off();
    if (!hold || !asynchronous_) return static_cast<bool>(hold);
    {
      const MutexLock lock{mutex_};
      if (any_stream_captures(caller)) return false;
      events.reserve(devices_.size());
      for (KnownDevice& device : devices_) events.emplace_back(device.driver, device.whole.lend_event());
      epoch = now_++;
    }
    event_calls_ += 2 * events.size();
    ++host_waits_;
    for (const auto& [driver, event] : events) driver->record_all(event);
  }
  for (const auto& [driver, event] : events) driver->wait_on_host(event);

  const MutexLock lock{mutex_};
  for (const auto& waited : events) {
    KnownDevice& device = device_of(*waited.first);
    device.whole.finish_through(epoch);
    for (auto& [handle, stream] : device.streams) stream.timeline.finish_through(epoch);
  }
  fenced_ = std::max(fenced_, epoch);
  // A device that was first seen meanwhile had no part in that epoch.
  if (epoch > passed_) passed_ = epoch;
  return true;
}

}  // namespace pagewell
