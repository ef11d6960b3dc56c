#include "heap/timeline.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include "base/error.h"

namespace pagewell {

Timeline::Timeline(Driver& driver, StreamRef stream, std::size_t index, Stats& stats)
    : finished_{driver.capabilities().asynchronous ? 0 : std::numeric_limits<Epoch>::max()},
      driver_{&driver},
      stream_{stream},
      index_{index},
      stats_{&stats} {}

Timeline::~Timeline() {
  for (const Mark& mark : marks_) attempt([&] { driver_->destroy_event(mark.event); });
  for (const Event event : spare_events_) attempt([&] { driver_->destroy_event(event); });
}

void Timeline::end(Epoch epoch) {
  if (epoch < now_ || finished(epoch)) return;
  if (spare_events_.empty()) spare_events_.push_back(driver_->create_event());
  const Event event = spare_events_.back();
  ++stats_->event_calls;
  if (stream_.transient) {
    driver_->record_all(event);
  } else {
    driver_->record(event, stream_.handle);
  }
  marks_.push_back({.epoch = now_, .event = event});
  spare_events_.pop_back();
  ++now_;
}

void Timeline::poll() {
  while (!marks_.empty()) {
    ++stats_->event_calls;
    if (!driver_->finished(marks_.front().event)) return;
    finish_through(marks_.front().epoch);
  }
}

void Timeline::wait_on_host(Epoch epoch) {
  if (finished(epoch)) return;
  const Mark mark = mark_covering(epoch);
  ++stats_->event_calls;
  ++stats_->host_waits;
  driver_->wait_on_host(mark.event);
  finish_through(mark.epoch);
}

void Timeline::wait_on_stream(Stream waiter, Epoch epoch) {
  poll();
  if (finished(epoch)) return;
  const Mark mark = mark_covering(epoch);
  ++stats_->event_calls;
  driver_->wait_on_stream(waiter, mark.event);
}

void Timeline::note_all_finished() {
  if (!finished(now_)) finish_through(now_++);
}

Timeline::Mark Timeline::mark_covering(Epoch epoch) {
  end(epoch);
  return marks_[epoch - marks_.front().epoch];
}

void Timeline::finish_through(Epoch epoch) {
  for (; !marks_.empty() && marks_.front().epoch <= epoch; marks_.pop_front()) {
    spare_events_.push_back(marks_.front().event);
  }
  finished_ = epoch;
}

void FenceSet::add(Fence fence) {
  if (fence.passed()) return;
  const auto known = std::ranges::find(fences_, fence.timeline, &Fence::timeline);
  if (known == fences_.end()) {
    fences_.push_back(fence);
  } else {
    known->epoch = std::max(known->epoch, fence.epoch);
  }
}

void FenceSet::wait_on_host() const {
  for (const Fence& fence : fences_) fence.timeline->wait_on_host(fence.epoch);
}

void FenceSet::wait_on_stream(Stream waiter) const {
  for (const Fence& fence : fences_) fence.timeline->wait_on_stream(waiter, fence.epoch);
}

Timelines::Timelines(Driver& driver, Stats& stats) : stats_{&stats} {
  all_.emplace_back(driver, StreamRef{.transient = true}, 0, stats);
}

Timeline& Timelines::of(Driver& owner, StreamRef stream) {
  for (Timeline& timeline : all_ | std::views::drop(1)) {
    if (timeline.stream() == stream && &timeline.driver() == &owner) return timeline;
  }
  return all_.emplace_back(owner, stream, all_.size(), *stats_);
}

void Timelines::wait_for_peers() {
  std::set<Driver*> peers;
  for (const Timeline& timeline : all_) peers.insert(&timeline.driver());
  peers.erase(&whole_device().driver());
  for (Driver* peer : peers) {
    Timeline& whole_peer = of(*peer, {.transient = true});
    whole_peer.wait_on_host(whole_peer.now());
  }
}

void Timelines::wait_for_device() {
  Timeline& device = whole_device();
  device.wait_on_host(device.now());
  for (Timeline& timeline : all_) {
    if (&timeline.driver() == &device.driver()) timeline.note_all_finished();
  }
}

}  // namespace pagewell
