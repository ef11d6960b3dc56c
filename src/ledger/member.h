// One process's place in one device's ledger.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "base/error.h"
#include "ledger/device_gauge.h"
#include "ledger/presence.h"
#include "ledger/shares.h"
#include "pages/budget.h"

namespace pagewell::ledger {

/// Joins the parts that do the work (`Account`, `Holdings`, `Lender` and `Neighbours`) into a heap's `Budget`. Any
/// thread may call any method, and none waits for a process that is stopped.
///
/// If the ledger fails under a running program, the member warns once and goes on by the claims that it saw last. In a
/// forked child it enters the ledger anew on first use, with no reservation, and counts only the pages taken since. The
/// child makes new parts for that, so a fork needs none of their locks.
class Member : public Budget {
 public:
  /// Enters the ledger, or throws. Only the default folder's failure is borne with a warning, unless `required`.
  Member(DeviceFacts facts, bool required, std::uint64_t process = process_identity());
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  ~Member() override;

  [[nodiscard]] const DeviceFacts& device() const { return device_.facts(); }
  /// From now on it heeds the device's free memory. `forked` runs in a forked child, as it enters the ledger. Call it
  /// once.
  void attach(Driver& driver, std::function<void()> forked = {});

  /// Makes `size` the cap and the reservation of `group`, or with zero, ends both. `Code::out_of_memory`, with no
  /// change, if it does not fit.
  void reserve(Bytes size, std::uint64_t group);
  /// The cap alone, for a process that takes turns: it gets its room when its turn comes.
  void cap(Bytes size, std::uint64_t group);
  [[nodiscard]] Bytes reserved();
  /// As they are now.
  Shares shares();

  bool take(Bytes size) override;
  void give(Bytes size) noexcept override;
  void mark_external(Bytes size) noexcept override;
  void give_external(Bytes size) noexcept override;
  Bytes room() override;
  Bytes room_under_cap() override;
  std::string refusal(Bytes size) override;
  bool capped() override;
  bool ask_neighbours(Bytes size) override;
  std::string neighbours() override;
  void recall(Bytes size, Bytes idle) override;
  void note_paused(Bytes total) noexcept override;
  void count(const Counters& more) noexcept override;

  /// `recall` for a caller that will try again: on failure it takes a place in the queue. The place, or the share once
  /// it is granted, is kept until `stop_waiting`.
  bool await(Bytes size, Bytes idle);
  void stop_waiting() noexcept;

  // For the steward

  /// Gives the heartbeat, so it must be called several times a second, and enters the ledger again if that failed or
  /// was deleted. True if usage has to be published anew.
  bool mend();
  void publish(Usage usage);
  bool has_lent();
  /// Whether a neighbour has asked for idle pages since the last call. If so, `answer` must follow.
  bool asked();
  void answer();

 private:
  struct Parts;

  /// This process's, which after a fork it first makes.
  Parts& parts();

  DeviceGauge device_;
  std::function<void()> forked_;
  std::atomic<bool> attached_{false};  // `forked_` is complete, even to a child that was forked during `attach`.
  std::atomic<Parts*> parts_;
};

}  // namespace pagewell::ledger
