// Stops a process, pages it out and brings it back: for other programs, or because somebody has paused it.
//
//     running -> draining <-> drained -> stopped -> running
//
// A drain that takes too long ends in `running` too, and the process then refuses for a while.
#pragma once

#include <atomic>

#include "ledger/claim.h"
#include "turns/board.h"
#include "turns/pacer.h"
#include "turns/pausing.h"
#include "turns/safe_point.h"
#include "turns/waiter.h"

namespace pagewell::turns {

struct Settings {
  std::uint64_t command = 0;  // Zero if the process takes no turns.
  std::optional<Duration> slice{};
  Bytes host_limit = SwapPlace{}.host_limit;
  std::function<std::string()> backup_folder{};
};

class Scheduler {
 public:
  explicit Scheduler(Settings settings);

  // For any thread

  /// The heap's driver has a `Door`. Both outlive the scheduler.
  void add(Heap& heap, Budget& budget);
  Turns::Grant await_room(Ask ask) { return asks_.wait(std::move(ask)); }
  [[nodiscard]] ledger::Activity activity() const { return activity_; }
  /// Whether the process has paused itself, and has not come back.
  [[nodiscard]] bool paused_until_used() const { return paused_until_used_; }

  // For its own thread

  /// Does what is due, which may take milliseconds, and returns how long to `rest`.
  std::chrono::microseconds tick() noexcept;
  void rest(std::chrono::microseconds most) const { pausing_.wait(most); }
  /// At exit. No call waits from now on.
  void end() noexcept;

 private:
  /// Why the process is not running.
  enum class Reason : std::uint8_t {
    neighbour,
    repayment,  // It swaps its borrowed host pages for the device's.
    client,
  };

  void seat_arrivals();
  void observe();
  void heed_client();
  void run();
  void review_copies();
  void judge_asks();
  [[nodiscard]] bool wants_repayment();
  void drain();
  void step(int calls);
  void decide(const Ask& ask, Turns::Verdict verdict);
  void stay_stopped();
  void stay_paused();
  bool page_out_as_ordered();
  void come_back(const Kin& kin);

  void begin_drain(Reason reason);
  void stop();
  void start();
  void call_back();
  void fail(const Error& error);
  void refuse();
  void break_down(const Error& error);

  Reply status();
  void count(const Counters& counters);
  void publish();
  [[nodiscard]] bool takes_turns() const { return settings_.command != 0; }
  [[nodiscard]] bool drains() const { return mine_.phase == Phase::draining || mine_.phase == Phase::drained; }
  bool all_pages_in() noexcept;
  bool calls_wait() { return safe_point_.wanted() || asks_.any(); }
  [[nodiscard]] bool lately_ordered() const;
  [[nodiscard]] SwapPlace place() const;
  Waiter::Scene scene() { return {mine_, others_, now_}; }

  const Settings settings_;
  Mutex arrivals_mutex_;
  std::vector<Seat> arrivals_ PAGEWELL_GUARDED_BY(arrivals_mutex_);
  Asks asks_;
  std::atomic<ledger::Activity> activity_{ledger::Activity::running};
  std::atomic<bool> paused_until_used_{false};

  Time now_ = Clock::now();
  std::vector<Seat> seats_;
  SafePoint safe_point_;
  Pacer pacer_;
  Turn turn_{settings_.slice, now_};
  Waiter waiter_{turn_};
  Pausing pausing_{[this] { return status(); }};
  Board board_;
  Standing mine_;
  std::vector<Neighbour> others_;
  bool contended_ = false;
  bool moved_ = false;  // In this tick.

  Reason reason_ = Reason::neighbour;
  Time phase_began_{};
  Time drain_deadline_{};
  Time last_ordered_{};
  Time next_repayment_{};
  Time next_host_check_{};
  std::optional<Time> drop_copies_at_;
  std::optional<Time> failing_since_;  // To bring pages back.
  unsigned refusals_ = 0;              // In a row.
  bool committed_ = false;             // Its whole command has been seen to be drained.
  bool called_back_ = false;           // It wants its pages, though no call may be waiting.
  bool gave_way_ = false;
  bool was_paused_ = false;
  bool warned_ = false;
  std::optional<Error> loss_;
};

}  // namespace pagewell::turns
