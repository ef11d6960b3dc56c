#include "turns/control.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "ledger/presence.h"

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// A client that was stopped must not keep the process's work held.
constexpr auto longest_silence = 5s;

/// It is in no file system, so root finds it whatever the process's state folder is, and it ends with the process.
sockaddr_un address_of(int pid) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  concat("pagewell-", ledger::own_pid_namespace(), "-", pid).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

Descriptor new_socket() {
  return Descriptor{[] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }};
}

std::optional<uid_t> user_of_peer(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  return peer.uid;
}

template <class Message>
bool send_message(const Descriptor& socket, const Message& message) {
  static_assert(std::has_unique_object_representations_v<Message>);
  return send(socket.number(), &message, sizeof message, MSG_NOSIGNAL) == sizeof message;
}

using Packet = std::array<std::byte, sizeof(Reply) + 1>;

/// Empty if nothing has arrived, and no bytes if the peer has gone.
std::optional<std::span<const std::byte>> receive_packet(const Descriptor& socket, Packet& packet) {
  ssize_t size = recv(socket.number(), packet.data(), packet.size(), 0);
  // A peer that hangs up with ours unread is reported before its last words.
  if (size < 0 && errno == ECONNRESET) size = recv(socket.number(), packet.data(), packet.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return {};
  return std::span{packet}.first(static_cast<std::size_t>(std::max<ssize_t>(size, 0)));
}

template <class Message>
Message decode_message(std::span<const std::byte> bytes, bool (*is_sound)(const Message&)) {
  Message message{.magic = {}};
  if (bytes.size() == sizeof message) std::memcpy(static_cast<void*>(&message), bytes.data(), sizeof message);
  if (message.magic != control_magic || !is_sound(message)) {
    throw Error{Code::damaged, "the two sides do not understand each other. Use one release of pagewell for both"};
  }
  return message;
}

}  // namespace

Reply Reply::of(const Error& error) {
  Reply reply{.failure = static_cast<std::uint8_t>(raw(error.code()) + 1)};
  std::string_view{error.what()}.copy(reply.text.data(), reply.text.size() - 1);
  return reply;
}

void Reply::raise_failure() const {
  if (failure != 0) throw Error{static_cast<Code>(failure - 1), text.data()};
}

Command decode_command(std::span<const std::byte> bytes) {
  return decode_message<Command>(bytes, [](const Command& command) { return command.verb <= Command::Verb::resume; });
}

Reply decode_reply(std::span<const std::byte> bytes) {
  return decode_message<Reply>(
      bytes, [](const Reply& reply) { return reply.failure <= raw(Code::internal) + 1 && reply.text.back() == '\0'; });
}

// The process's end

Listener::Listener() : socket_{new_socket()} {
  const sockaddr_un address = address_of(getpid());
  if (bind(socket_.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(socket_.number(), SOMAXCONN) != 0) {
    socket_ = {};
  }
}

void Listener::wait(std::chrono::microseconds most) const {
  std::array<pollfd, 2> watched{{{.fd = socket_.number(), .events = POLLIN, .revents = 0},
                                 {.fd = client_.number(), .events = POLLIN, .revents = 0}}};
  const timespec timeout{.tv_sec = most / 1s, .tv_nsec = std::chrono::nanoseconds{most % 1s}.count()};
  ppoll(watched.data(), watched.size(), &timeout, nullptr);
}

void Listener::accept_all() {
  constexpr int most_at_once = 16;
  for (int count = 0; socket_ && count < most_at_once; ++count) {
    Descriptor next{[this] { return accept4(socket_.number(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK); }};
    if (!next) return;
    if (const std::optional<uid_t> user = user_of_peer(next); user != geteuid() && user != 0U) {
      send_message(next, Reply::of(Error{Code::wrong_state, "it is another user's. Be that user, or root"}));
    } else if (client_) {
      send_message(next, Reply::of(Error{Code::wrong_state, "another pause or resume of it is under way. Try again"}));
    } else {
      client_ = std::move(next);
      owes_reply_ = false;
      expiry_ = Clock::now() + longest_silence;
    }
  }
}

std::optional<Command> Listener::receive() {
  if (!client_) {
    accept_all();
    return {};
  }
  Packet packet{};
  const auto bytes = receive_packet(client_, packet);
  if (!bytes && (owes_reply_ || Clock::now() < expiry_)) {
    accept_all();
    return {};
  }
  try {
    if (bytes && !bytes->empty() && !std::exchange(owes_reply_, true)) return decode_command(*bytes);
  } catch (const Error& error) {
    reply(Reply::of(error));
  }
  client_ = {};  // The caller sees this before there is another.
  return {};
}

void Listener::reply(const Reply& reply) {
  owes_reply_ = false;
  expiry_ = Clock::now() + longest_silence;
  if (client_) send_message(client_, reply);
}

// The other end

std::optional<Client> Client::connect(int pid) {
  Descriptor socket = new_socket();
  const sockaddr_un address = address_of(pid);
  if (::connect(socket.number(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno == ECONNREFUSED) return {};
    throw system_error("connect to pid ", pid);
  }
  // Anybody could have taken the name. A process that cannot be dumped has root as the owner of its folder.
  struct stat process{};
  if (stat(concat("/proc/", pid).c_str(), &process) != 0) return {};
  if (process.st_uid != 0 && user_of_peer(socket) != process.st_uid) return {};
  return Client{pid, std::move(socket)};
}

void Client::send(const Command& command) const { send_message(socket_, command); }  // `receive` says why it failed.

std::optional<Reply> Client::receive(std::chrono::milliseconds most) const {
  pollfd watched{.fd = socket_.number(), .events = POLLIN, .revents = 0};
  poll(&watched, 1, static_cast<int>(most.count()));
  Packet packet{};
  const auto bytes = receive_packet(socket_, packet);
  if (!bytes) return {};
  if (bytes->empty()) throw Error{Code::unavailable, "it has ended"};
  const Reply reply = decode_reply(*bytes);
  reply.raise_failure();
  return reply;
}

}  // namespace pagewell::turns
