// The ledger of turns: one file for all devices, since a command's ranks move together whichever devices they are on.
//
// As in a device's ledger, a slot has one writer and counts only while that process holds its lock. So nothing here
// waits for another process, and one that dies leaves nothing to repair.
#pragma once

#include <map>
#include <optional>

#include "ledger/lock_file.h"
#include "turns/policy.h"

namespace pagewell::turns {

inline constexpr std::size_t most_processes = 256;

/// One thread uses it. While the file cannot be used the process seems to be alone, and it warns once.
class Board {
 public:
  /// The next `write` is due this long after the last.
  static constexpr std::chrono::milliseconds heartbeat{250};

  /// Whether another process waits or drains. It costs one system call.
  bool contended();
  std::vector<Neighbour> read(const Standing& mine, Time now);
  void write(const Standing& mine);

  /// The living processes, for a thread that is not on the board. Empty if there is none.
  static std::vector<Standing> glance();

 private:
  template <class Step>
  void use(const Step& step);
  /// Enters the file, if it has not or if that has been deleted.
  void mend(Time now);
  void enter(Time now);
  std::vector<std::optional<Standing>> read_slots();

  std::optional<ledger::LockFile> file_;
  std::size_t slot_ = 0;
  bool contending_ = false;
  bool warned_ = false;
  Time next_check_{};
  std::vector<Record> records_ = std::vector<Record>(most_processes);
  std::map<std::size_t, Standing> last_whole_;
};

}  // namespace pagewell::turns
