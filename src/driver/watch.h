// The part of a driver that sees the whole process's use of the device, whichever library it comes from. Any thread
// may call.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/barrier.h"
#include "base/units.h"

namespace pagewell {

enum class Stream : std::uintptr_t;

class Watch {
 public:
  struct UsedStream {
    Stream handle{};
    bool blocking = false;  // It and the default stream wait for each other.
  };

  Watch() = default;
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  virtual ~Watch() = default;

  /// Whether it knows the stream. If so the stream counts as used, and `Heap::end_stream` comes before its end.
  virtual bool follow(Stream stream) = 0;
  /// Apart from the default stream.
  virtual std::vector<UsedStream> used_streams() = 0;
  /// A number that changes if work has gone to a stream that only an event on the whole device can follow.
  virtual std::uint64_t unlisted_work() = 0;
  /// Runs `step` while the process queues no work. False, and not run, if that cannot be had almost at once.
  virtual bool while_quiet(const std::function<void()>& step) = 0;
  /// Holds the whole process's work, on every device. Null if there is no way to learn that a device has finished but
  /// to wait for it.
  virtual Door* door() { return nullptr; }
  /// Whether the process may have work that even an event on the whole device does not follow.
  virtual bool has_unseen_work() { return false; }

  /// Zero while no graph is being captured. The warm path reads it.
  [[nodiscard]] virtual const std::atomic<int>& captures() const = 0;
  /// False during a capture on this device. Otherwise none begins until `release_captures`.
  virtual bool hold_captures() noexcept = 0;
  virtual void release_captures() noexcept = 0;

  /// What other libraries have taken from the vendor's driver, by file name.
  virtual std::map<std::string, Bytes> libraries() = 0;
};

}  // namespace pagewell
