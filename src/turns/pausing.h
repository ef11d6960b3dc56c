// What the clients of a process's control socket want of it, and the replies that they are owed.
#pragma once

#include <functional>
#include <utility>

#include "turns/control.h"

namespace pagewell::turns {

/// One thread uses it.
class Pausing {
 public:
  enum class Wish : std::uint8_t {
    none,
    hold,    // At the safe point, with its pages where they are.
    pause,   // Paged out.
    resume,  // Paged in and still stopped, or else paused.
  };

  /// `status` gives a reply's `drained` and its sizes.
  explicit Pausing(std::function<Reply()> status) : status_{std::move(status)} {}

  void wait(std::chrono::microseconds most) const { listener_.wait(most); }
  /// Takes a command if there is one, and undoes what a client that has gone left half done.
  void serve();

  [[nodiscard]] Wish wish() const { return wish_; }
  /// The terms of the present pause.
  [[nodiscard]] const Command& terms() const { return terms_; }
  int take_step() { return std::exchange(step_, 0); }
  /// For how long a client has awaited its pause or its resume, if one does.
  [[nodiscard]] std::optional<std::chrono::nanoseconds> awaited() const;
  /// Whether a resume has waited for as long as it may, and if so the code for its failure.
  [[nodiscard]] std::optional<Code> overdue() const;

  /// The pause or the resume is complete.
  void succeed();
  /// Tells the client, and returns to what was before it came. False if there is none.
  bool fail(const Error& error);
  /// The process's own call ends a pause that was `until_used`.
  void end_pause() { wish_ = Wish::none; }

 private:
  using Clock = std::chrono::steady_clock;

  void obey(const Command& command);
  void undo();
  void answer();

  std::function<Reply()> status_;
  Listener listener_;
  Wish wish_ = Wish::none;
  Wish before_ = Wish::none;  // What to return to.
  Command terms_;
  int step_ = 0;
  std::optional<Clock::time_point> awaited_since_;
  std::uint64_t patience_ms_ = 0;
  std::optional<Reply> failure_;  // Of a hold, for its next command.
};

}  // namespace pagewell::turns
