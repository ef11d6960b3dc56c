#include "turns/asks.h"

#include <algorithm>

namespace pagewell::turns {

Turns::Grant Asks::wait(Ask ask) {
  std::list<Entry> mine{{.ask = std::move(ask)}};
  const auto entry = mine.begin();
  Turns::Grant grant{.hold = {nullptr, [this, entry](void* /*nothing*/) {
                                const std::scoped_lock lock{mutex_};
                                entries_.remove_if([&](const Entry& one) { return &one == &*entry; });
                              }}};
  std::unique_lock lock{mutex_};
  entries_.splice(entries_.end(), mine);
  decided_.wait(lock, [&] { return entry->verdict || closed_; });
  grant.verdict = entry->verdict.value_or(Turns::Verdict::never);
  return grant;
}

std::vector<Ask*> Asks::undecided() {
  std::vector<Ask*> found;
  const std::scoped_lock lock{mutex_};
  for (auto& [ask, verdict] : entries_) {
    if (!verdict && std::ranges::count(found, ask.device, &Ask::device) == 0) found.push_back(&ask);
  }
  return found;
}

void Asks::decide(const Ask& ask, Turns::Verdict verdict) {
  const std::scoped_lock lock{mutex_};
  for (Entry& entry : entries_) {
    if (&entry.ask == &ask) entry.verdict = verdict;
  }
  decided_.notify_all();
}

std::map<DeviceKey, Bytes> Asks::granted() {
  std::map<DeviceKey, Bytes> sums;
  const std::scoped_lock lock{mutex_};
  for (const auto& [ask, verdict] : entries_) {
    if (verdict == Turns::Verdict::room || verdict == Turns::Verdict::last_room) sums[ask.device] += ask.wanted;
  }
  return sums;
}

bool Asks::any() {
  const std::scoped_lock lock{mutex_};
  return !entries_.empty();
}

void Asks::close() {
  const std::scoped_lock lock{mutex_};
  closed_ = true;
  decided_.notify_all();
}

}  // namespace pagewell::turns
