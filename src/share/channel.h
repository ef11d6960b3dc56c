// One end of a connection between two processes: a message and its descriptors a packet. Nothing blocks but `wait`.
#pragma once

#include <sys/socket.h>

#include <chrono>
#include <optional>

#include "base/descriptor.h"
#include "share/message.h"

namespace pagewell::share {

using Clock = std::chrono::steady_clock;

class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_{std::move(socket)} {}

  /// -1 in a forked child.
  [[nodiscard]] int number() const { return socket_.number(); }
  /// The pid is zero if the peer is in a PID namespace that this process cannot see.
  [[nodiscard]] ucred peer() const;

  /// False if the peer is gone, or so far behind that there is no room. A `Layout` travels as `Opened`.
  bool send(Message message);
  /// Empty if nothing has arrived. `Code::unavailable` if the peer is gone, and `Code::damaged` for a bad message,
  /// after which the channel still works.
  std::optional<Message> receive();
  /// Whether there is something to `receive` by then.
  bool wait(Clock::time_point deadline);
  [[nodiscard]] bool hung_up() const;

 private:
  Descriptor socket_;
};

}  // namespace pagewell::share
