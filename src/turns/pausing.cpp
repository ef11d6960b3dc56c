#include "turns/pausing.h"

#include "turns/pacer.h"

namespace pagewell::turns {

void Pausing::serve() {
  if (const std::optional<Command> command = listener_.receive()) obey(*command);
  if (listener_.connected()) return;
  failure_.reset();
  undo();
}

void Pausing::obey(const Command& command) {
  using Verb = Command::Verb;
  if (failure_) return listener_.reply(*failure_);
  const bool paused = wish_ == Wish::pause;
  const bool outranked = paused && (terms_.releasing != 0 || command.until_used > terms_.until_used);
  if (command.verb == Verb::hold || command.verb == Verb::step) {
    if (!paused) wish_ = Wish::hold;
    step_ = command.verb == Verb::step
                ? static_cast<int>(std::min<std::uint64_t>(command.amount, Pacer::longest_stride))
                : 0;
  } else if (command.verb == Verb::pause && !outranked) {
    before_ = std::exchange(wish_, Wish::pause) == Wish::pause ? Wish::pause : Wish::none;
    terms_ = command;
    awaited_since_ = Clock::now();
  } else if (command.verb == Verb::unpause) {
    wish_ = Wish::none;
  } else if (command.verb == Verb::resume && paused) {
    before_ = std::exchange(wish_, Wish::resume);
    terms_.releasing = 0;  // The client has restored the contexts.
    patience_ms_ = command.amount;
    awaited_since_ = Clock::now();
  }
  if (!awaited_since_) answer();
}

void Pausing::undo() {
  if (std::exchange(awaited_since_, std::nullopt)) wish_ = before_;
  if (wish_ == Wish::hold) wish_ = Wish::none;
  if (wish_ == Wish::resume) wish_ = Wish::pause;
}

void Pausing::answer() {
  Reply reply = status_();
  reply.paused = wish_ == Wish::pause ? 1 : 0;
  reply.released = wish_ == Wish::pause ? terms_.releasing : 0;
  listener_.reply(reply);
}

std::optional<std::chrono::nanoseconds> Pausing::awaited() const {
  return awaited_since_ ? std::optional{Clock::now() - *awaited_since_} : std::nullopt;
}

std::optional<Code> Pausing::overdue() const {
  const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(awaited().value_or(Clock::duration{}));
  if (wish_ != Wish::resume || std::cmp_less(waited.count(), patience_ms_)) return {};
  return patience_ms_ == 0 ? Code::out_of_memory : Code::timed_out;
}

void Pausing::succeed() {
  if (std::exchange(awaited_since_, std::nullopt)) answer();
}

bool Pausing::fail(const Error& error) {
  if (awaited_since_) {
    listener_.reply(Reply::of(error));
  } else if (wish_ == Wish::hold) {
    failure_ = Reply::of(error);
  } else {
    return false;
  }
  undo();
  return true;
}

}  // namespace pagewell::turns
