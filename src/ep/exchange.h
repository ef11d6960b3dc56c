// One rank's end of dispatch and combine within a node: it puts the steps in order. steps/call.h and layout.h define
// the words.
//
// A *meeting* is a signal and then a wait. Every round of a dispatch is: meet, send, meet, receive. Of a combine: meet,
// push, meet, reduce, and at the very end one more meeting, after which no peer reads this rank's input. A low-latency
// call has only the middle meeting, and may be cut in two there. Where late peers are masked, `admit` precedes it.
#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ep/faults.h"
#include "ep/rendezvous.h"
#include "ep/runner.h"
#include "ep/steps/layout.h"
#include "ep/window.h"
#include "share/share.h"

namespace pagewell::ep {

struct Settings {
  Device device;
  int peer = 0, peers = 1, node = 0, nodes = 1;
  Bytes staging{};
  Bytes spare{};          // After the staging, for the caller.
  Bytes lendable{};       // For tensors that peers reach directly.
  bool anywhere = false;  // The peers share this process, and may use any tensor directly.
  bool masks_late = false;
  std::chrono::nanoseconds timeout{};       // For a peer.
  std::chrono::nanoseconds host_timeout{};  // For the counts of a synced dispatch.
  Toolchain toolchain;
  Purpose purpose = Purpose::experts;
};

/// What a synced dispatch learns before it sizes its outputs.
struct Counts {
  int max_tokens = 0;
  int received = 0;
  std::vector<int> experts;
};

/// One thread at a time. The caller checks that a `Call`'s tensors fit its shape.
///
/// A fault is thrown as `Code::wrong_state`. If the call waited for it, and no peer is missing, the exchange goes on
/// working. Otherwise it is thrown by every later call, until the next `connect`.
class Exchange {
 public:
  Exchange(Host& host, Settings settings);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() { close(); }

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const std::shared_ptr<Window>& window() const { return window_; }
  /// It ends with the staging and the spare bytes. With `masks_late` the epochs come first, so that ranks that have
  /// missed calls get back in step when all zero it.
  [[nodiscard]] Range memory() const;
  /// An int for each peer.
  [[nodiscard]] Range masks() const { return {window_->range().start, Bytes{sizeof(int)} * peers()}; }

  // Connecting starts afresh, but for the masks. No rank may make a call until all have connected.

  /// For the peers in other processes.
  [[nodiscard]] std::string token() const;
  void connect(std::span<const std::string> tokens);
  void connect(std::span<const Exchange* const> in_process);
  /// Waits for the device first.
  void disconnect();
  /// Every peer has disconnected. A pipeline keeps the tensors that are on their way.
  void pause() { window_->pause(settings_.purpose == Purpose::pipeline ? window_->range() : masks()); }
  /// What keeps each peer's window mapped.
  [[nodiscard]] const std::vector<std::shared_ptr<const void>>& mappings() const { return peers_; }

  /// A piece of the window for work on `stream`, or null if there is no room. It keeps the window alive, and comes back
  /// when its last owner goes. `spare` counts outside a capture and `pool` in one: see `Loans`.
  std::shared_ptr<const Range> lend(Bytes size, Stream stream, Bytes spare, const std::string& pool);
  /// Orders the stream after the calls so far, and later ones after it.
  void follow(Stream stream) { follow(stream, last_stream_); }
  /// The same for calls that keep an order of their own, of which the last was on `last`.
  void follow(Stream stream, std::optional<Stream>& last);

  /// What the destructor does, for a caller that must not wait there. No call may follow.
  void close() noexcept;

  /// A synced dispatch sends its counts, waits for the peers', and only then is a `dispatch`. No other call comes
  /// between.
  void tell_counts(Call call, const Queue& queue);
  Counts learn_counts(Call call, const Queue& queue);
  void dispatch(Call call, const Queue& queue);
  void combine(Call call, const Queue& queue);
  /// The halves of a combine. The first pushes a round's rows, and reads no bias. No other call comes between them.
  void start_combine(Call& call, const Queue& queue);
  void finish_combine(Call call, const Queue& queue);
  /// The halves of a low-latency call. No other call comes between them.
  void start(Call call, const Queue& queue);
  void finish(Call call, const Queue& queue);
  /// Both halves.
  void low_latency(Call call, const Queue& queue);
  /// The peers must agree on `shape`, whose verb is the barrier's.
  void barrier(const Queue& queue, const Shape& shape = {});
  /// Takes the place of a call whose shape `rank`, on another node, does not share. It fails on every peer.
  void refuse(const Shape& mine, int rank, const Shape& theirs, const Queue& queue);
  /// For the steps that involve no peer.
  void run_alone(Step step, Call call, const Queue& queue);

  // For the steps of steps/extras.h.

  [[nodiscard]] Runner& runner() { return runner_; }
  /// Has all that the exchange sets. It throws if the exchange is paused or has failed.
  [[nodiscard]] Call new_call() const;
  /// Ends a call. On the CPU its steps have run, so this throws any fault of theirs.
  void leave(const Queue& queue);

  [[nodiscard]] bool failed() const;
  void check() const;

  // A call takes the next *ticket* if peers may use its output or input outside the window. One that was given up may
  // do so at any time, so the caller keeps those until that ticket has concluded, or every peer has disconnected.

  [[nodiscard]] Offset last_ticket() const { return tickets_; }
  /// Every ticket up to this one has.
  [[nodiscard]] Offset concluded() const;

 private:
  [[nodiscard]] std::size_t peers() const { return static_cast<std::size_t>(settings_.peers); }
  void fill(Call& call) const;
  void admit(const Call& call, const Queue& queue);
  void require_ready() const;
  void enter(Call& call, const Queue& queue);
  void announce(Call& call, const char* rows, const Queue& queue);
  void publish(std::span<char* const> windows);
  void signal(const Call& call, const Queue& queue);
  void wait(const Call& call, const Queue& queue, Step step);
  void meet(Call call, const Queue& queue, Step step = Step::wait, int times = 1);
  void send_unasked(Call& call, const Queue& queue);
  void run_and_signal(Step step, Call call, const Queue& queue);
  void run_and_meet(Step step, Closing closing, Call call, const Queue& queue);
  void end_round(Call& call, const Queue& queue);
  void combine_rest(Call& call, const Queue& queue);
  void await_counts(const Queue& queue);
  void settle(const Queue& queue);

  Host* host_;
  Settings settings_;
  Runner runner_;
  std::shared_ptr<Window> window_;
  std::shared_ptr<Presence> presence_;
  std::shared_ptr<const Event> event_;
  std::vector<std::shared_ptr<const void>> peers_;  // They keep the peers' windows mapped. Empty while disconnected.
  std::optional<Rendezvous> rendezvous_;
  std::optional<Stream> last_stream_;
  Offset tickets_ = 0;
  bool stuck_ = false;  // The host gave up waiting for the device.
};

}  // namespace pagewell::ep
