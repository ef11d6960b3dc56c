// One device's ledger: a header, a slot for each process's claim, and further on a place for each one's usage.
//
// Each change is one write to one slot, and a claim counts only while its owner holds the slot's lock. So a process
// that dies at any point leaves nothing to repair. The file is never mapped: truncating it would then kill its users.
#pragma once

#include <string>
#include <vector>

#include "base/finally.h"
#include "ledger/claim.h"
#include "ledger/lock_file.h"

namespace pagewell::ledger {

inline constexpr std::uint64_t layout_version = 1;
inline constexpr std::size_t most_processes = 1024;
inline constexpr std::chrono::seconds patience_for_turn{10};

/// Throws `Code::damaged` for a file that is not a sound ledger of this version.
class LedgerFile {
 public:
  LedgerFile(const std::string& folder, const std::string& uuid, Access access);

  /// The devices that have a ledger in `folder`.
  static std::vector<std::string> uuids(const std::string& folder);

  [[nodiscard]] bool deleted() const { return file_.deleted(); }

  /// No other process changes a claim while the result lives. `Code::timed_out` if one keeps its turn too long.
  [[nodiscard]] auto take_turn(Clock::duration patience = patience_for_turn) const {
    begin_turn(patience);
    return Finally{[this] { end_turn(); }};
  }

  // In a turn

  /// Those of the other living processes, and bare loans. `mine` is the caller's slot.
  [[nodiscard]] std::vector<Claim> claims(std::size_t mine = most_processes) const;
  /// Enters `claim`, for as long as this object lives, and sets its slot, which none of `others` has.
  void take_slot(Claim& claim, std::span<const Claim> others);
  void write(const Claim& claim) const;

  // At any time

  /// Past 64 KiB of tags, it leaves out the smallest.
  void write(const Claim& claim, const Usage& usage) const;
  /// All zeroes until the process has published any.
  [[nodiscard]] Usage usage(const Claim& claim) const;

  /// Asks that process for its idle pages, until `hush` or this one's end.
  void ring(const Claim& claim) const;
  void hush() const noexcept;
  [[nodiscard]] bool rung(const Claim& claim) const;

 private:
  void begin_turn(Clock::duration patience) const;
  void end_turn() const noexcept;
  [[noreturn]] void damaged(const std::string& how) const;

  LockFile file_;
  Access access_;
};

}  // namespace pagewell::ledger
