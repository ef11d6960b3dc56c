#include "ep/rendezvous.h"

namespace pagewell::ep {

Rendezvous::Rendezvous(Launcher& launcher, std::vector<std::shared_ptr<Presence>> ranks, int own)
    : launcher_{&launcher},
      ranks_{std::move(ranks)},
      own_{ranks_.at(static_cast<std::size_t>(own)).get()},
      absent_at_(ranks_.size(), ~std::uint64_t{0}) {
  own_->signals = 0;
}

void Rendezvous::signalled(Stream stream) {
  if (launcher_->capturing(stream)) launcher_->record(*own_->events[(own_->signals + 1) % 2], stream);
  ++own_->signals;
}

void Rendezvous::await(Stream stream, std::chrono::nanoseconds patience) {
  const std::uint64_t wanted = own_->signals;
  const bool capturing = launcher_->capturing(stream);
  const Clock::time_point began = Clock::now();
  for (std::size_t index = 0; index < ranks_.size(); ++index) {
    const Presence& rank = *ranks_[index];
    if (&rank == own_ || rank.signals == absent_at_[index]) continue;
    if (!poll(began, patience, [&](auto /*waited*/) { return rank.signals >= wanted; })) {
      absent_at_[index] = rank.signals;
    } else if (capturing) {
      launcher_->wait(stream, *rank.events[wanted % 2]);
    }
  }
}

}  // namespace pagewell::ep
