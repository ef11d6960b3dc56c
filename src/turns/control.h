// What `pagewell pause` and `resume` say to a process, over a Unix socket that is named after its pid. Each request
// gets one reply. A pause that loses its connection before its reply is undone.
#pragma once

#include <array>
#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/units.h"

namespace pagewell::turns {

inline constexpr std::array<char, 12> control_magic{"pagewell/1"};

struct Command {
  enum class Verb : std::uint8_t {
    look,
    hold,     // Approach the safe point. The reply says at once whether it has been reached.
    step,     // The same, after letting `amount` calls through.
    pause,    // At the safe point: page everything out, and stay so.
    unpause,  // Run again, as soon as there is room. The reply comes at once.
    resume,   // Bring the pages back now, and stay stopped for `unpause`. Otherwise stay paused.
  };

  std::array<char, 12> magic = control_magic;
  Verb verb = Verb::look;
  std::uint8_t to_disk = 0;
  std::uint8_t until_used = 0;  // The process's next GPU call ends the pause.
  std::uint8_t releasing = 0;   // Its contexts are about to go, so it must leave the driver alone.
  std::uint64_t amount = 0;     // For `resume`, the milliseconds to wait for room.
};

enum class Drained : std::uint8_t { no, yes, with_calls_waiting };

struct Reply {
  std::array<char, 12> magic = control_magic;
  std::uint8_t failure = 0;  // A `Code`, plus one.
  Drained drained = Drained::no;
  std::uint8_t paused = 0;
  std::uint8_t released = 0;
  Bytes out{};
  Bytes resident{};
  std::array<char, 1024> text{};  // Why it failed.

  static Reply of(const Error& error);
  void raise_failure() const;
};

/// Each throws `Code::damaged` for anything but a whole message of this release.
Command decode_command(std::span<const std::byte> bytes);
Reply decode_reply(std::span<const std::byte> bytes);

/// A process's end. It serves one connection at a time, and only its own user and root.
class Listener {
 public:
  /// Without a socket the process only cannot be paused.
  Listener();

  /// Returns by then, or once there may be a command.
  void wait(std::chrono::microseconds most) const;
  /// The next one, unless the last still awaits its reply.
  std::optional<Command> receive();
  void reply(const Reply& reply);
  /// False once the client has gone, or has been silent for long.
  [[nodiscard]] bool connected() const { return static_cast<bool>(client_); }

 private:
  void accept_all();

  Descriptor socket_;
  Descriptor client_;
  bool owes_reply_ = false;
  std::chrono::steady_clock::time_point expiry_;
};

/// The other end.
class Client {
 public:
  /// Empty if no such process listens.
  static std::optional<Client> connect(int pid);

  [[nodiscard]] int pid() const { return pid_; }
  void send(const Command& command) const;
  /// Empty if none has come by then. It throws the failure of a reply.
  [[nodiscard]] std::optional<Reply> receive(std::chrono::milliseconds most) const;

 private:
  Client(int pid, Descriptor socket) : pid_{pid}, socket_{std::move(socket)} {}

  int pid_;
  Descriptor socket_;
};

}  // namespace pagewell::turns
