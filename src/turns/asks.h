// The threads of this process that wait for room.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>

#include "pages/turns.h"
#include "turns/standing.h"

namespace pagewell::turns {

struct Ask {
  DeviceKey device{};
  Bytes least{};
  Bytes wanted{};
  bool may_borrow = false;
  /// What the device has free for it. Null before there is a context to ask in.
  std::function<Bytes()> room{};

  /// The scheduler's stand-in for that: what the neighbours have given up since they had this much is free.
  Bytes neighbours_had{};
};

/// Any thread may call.
class Asks {
 public:
  /// Waits for the scheduler's verdict.
  Turns::Grant wait(Ask ask);

  /// The oldest without a verdict on each device. They stay valid until `decide`.
  std::vector<Ask*> undecided();
  void decide(const Ask& ask, Turns::Verdict verdict);
  /// What threads have been granted, and may not have taken yet.
  std::map<DeviceKey, Bytes> granted();
  bool any();
  /// Every verdict is `never` from now on.
  void close();

 private:
  struct Entry {
    Ask ask;
    std::optional<Turns::Verdict> verdict{};
  };

  std::mutex mutex_;
  std::condition_variable decided_;
  std::list<Entry> entries_;
  bool closed_ = false;
};

}  // namespace pagewell::turns
