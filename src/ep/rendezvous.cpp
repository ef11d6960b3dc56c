#include "ep/rendezvous.h"

namespace pagewell::ep {

Rendezvous::Rendezvous(Launcher& launcher, std::vector<std::shared_ptr<Presence>> ranks, int own)
    : launcher_{&launcher},
      ranks_{std::move(ranks)},
      own_{static_cast<std::size_t>(own)},
      absent_at_(ranks_.size(), ~std::uint64_t{0}) {
  const std::scoped_lock lock{ranks_[own_]->mutex};
  ranks_[own_]->signals = 0;
}

void Rendezvous::signalled(Stream stream) {
  Presence& own = *ranks_[own_];
  if (launcher_->capturing(stream)) launcher_->record(*own.events[(own.signals + 1) % 2], stream);
  {
    const std::scoped_lock lock{own.mutex};
    ++own.signals;
  }
  own.changed.notify_all();
}

void Rendezvous::await(Stream stream, std::chrono::nanoseconds patience) {
  const std::uint64_t wanted = ranks_[own_]->signals;
  const bool capturing = launcher_->capturing(stream);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (std::size_t index = ranks_.size(); index-- > 0;) {  // The last is likely to come last: one sleep does.
    Presence& rank = *ranks_[index];
    std::unique_lock lock{rank.mutex};
    if (index == own_ || rank.signals == absent_at_[index]) continue;
    if (!rank.changed.wait_until(lock, deadline, [&] { return rank.signals >= wanted; })) {
      absent_at_[index] = rank.signals;
    } else if (capturing) {
      launcher_->wait(stream, *rank.events[wanted % 2]);
    }
  }
}

}  // namespace pagewell::ep
