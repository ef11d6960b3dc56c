// Which of the device's work is known to have finished.
//
// Time is cut into numbered *epochs*, and a free only notes the current one. An epoch has *passed* once the work that
// every known stream had queued by its end is seen to have finished. Any stream may still be using a freed block, since
// programs order their streams in place of calling `record_stream`. So only then may its pages go to another stream or
// lose a mapping.
//
// An event on the whole device would break other libraries' captures, so an epoch is ended stream by stream. An
// external stream may have been destroyed, and can be asked only during a call that names it. Until that comes, epochs
// pass only by `mark_devices` or `wait`.
//
// A driver's `Watch` lifts those limits for the streams that it knows. It lists all that have had work, whoever made
// them, and announces each one's end. The others are then left out, so fences cost less and come more often.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "pages/captures.h"
#include "pages/timeline.h"

namespace pagewell {

/// A stream of this device or of a peer.
struct StreamUse {
  Driver* owner = nullptr;
  StreamRef stream;

  friend bool operator==(const StreamUse&, const StreamUse&) = default;
};

enum class Occasion : std::uint8_t { allocation, free };

/// Any thread may call. Only `wait` blocks, and only it and `mark_devices` report a failure of the driver: after any
/// other, an epoch merely passes later. `caller` is the stream that the request under way names, if there is one.
class Fences {
 public:
  Fences(Driver& driver, Captures& captures);

  [[nodiscard]] Epoch now() const { return now_.load(); }
  [[nodiscard]] Epoch latest_passed() const { return passed_.load(std::memory_order_acquire); }
  [[nodiscard]] bool passed(Epoch epoch) const { return epoch <= latest_passed(); }

  /// Comes before any work of that stream uses the heap, and for an external one with each call that names it.
  void note(const StreamUse& use) PAGEWELL_UNLOCKED;
  /// `captures` are those of the owner's device, which then hold fences off as this one's do.
  void add_streams(Driver& owner, Captures& captures, StreamLister list) PAGEWELL_UNLOCKED;

  /// A stream that the owner's `Watch` knows is about to be destroyed. Its work may still be running.
  void end_stream(Driver& owner, Stream handle) noexcept PAGEWELL_UNLOCKED;

  /// Ends the epoch on every stream, and learns what has finished. `outside_captures` is the request's.
  void advance(std::optional<Stream> caller, bool outside_captures = false) PAGEWELL_UNLOCKED {
    step(caller, true);
    if (outside_captures) cover_external_streams();
  }
  /// Learns what has finished. It also ends the epoch, but with many streams only now and then.
  void tick(std::optional<Stream> caller) PAGEWELL_UNLOCKED { step(caller, false); }
  /// Sees to it that `epoch` will finish on one stream, and returns the latest that has. For a stream that may have
  /// been destroyed, that takes a call that names it, or an event on its whole device, which only a free may record.
  Epoch follow(const StreamUse& use, Epoch epoch, Occasion occasion) PAGEWELL_UNLOCKED;

  /// Ends the epoch with an event on each whole device, and returns it. Empty during a capture.
  std::optional<Epoch> mark_devices() PAGEWELL_UNLOCKED;
  /// Whether those events have finished. The epoch has then passed. False during a capture.
  bool devices_finished(Epoch epoch) PAGEWELL_UNLOCKED;
  /// The caller knows that no device has any work, so the current epoch passes with no event.
  void note_no_work() PAGEWELL_UNLOCKED;
  /// Blocks until the current epoch has passed. False, at once, during a capture.
  bool wait(std::optional<Stream> caller = {}) PAGEWELL_UNLOCKED;
  /// Whether `wait` would. It also sees captures that nobody announced, on the streams that can be asked.
  bool can_wait(std::optional<Stream> caller) PAGEWELL_UNLOCKED;

  [[nodiscard]] std::uint64_t event_calls() const { return event_calls_; }
  [[nodiscard]] std::uint64_t host_waits() const { return host_waits_; }

  void lock_for_fork() PAGEWELL_UNCHECKED { mutex_.lock(); }
  void unlock_after_fork() PAGEWELL_UNCHECKED { mutex_.unlock(); }

 private:
  struct KnownStream {
    KnownStream(Driver& driver, Stream stream, std::atomic<std::uint64_t>& calls) : timeline{driver, stream, calls} {}

    Timeline timeline;
    bool external = false;
    bool watched = false;    // The watch announces its end, so it is not `external`, whoever made it.
    bool blocking = false;   // Known only if it is watched.
    bool owes_mark = false;  // An epoch ended while it could not be asked.
    std::optional<StreamIdentity> identity;
  };

  struct KnownDevice {
    KnownDevice(Driver& owner, std::atomic<std::uint64_t>& calls) : driver{&owner}, whole{owner, std::nullopt, calls} {}

    Driver* driver;
    Watch* watch = driver->watch();
    Timeline whole;
    std::map<Stream, KnownStream> streams;
    std::multimap<Stream, KnownStream> ended;  // Watched streams that were destroyed with work unfinished.
    std::uint64_t unlisted_work = 0;           // As the watch last gave it.
    std::vector<StreamLister> listers;
    Epoch lost = 0;  // By this epoch, a stream had been destroyed whose work only `whole` can follow.
    bool has_blocking_streams = false;
  };

  /// True while no capture can begin on any device that a fence touches.
  struct Holds {
    Captures::Hold own;
    std::vector<Captures::Hold> peers;

    explicit operator bool() const {
      return own && std::ranges::all_of(peers, [](const Captures::Hold& hold) { return static_cast<bool>(hold); });
    }
  };

  Holds hold_captures_off() PAGEWELL_EXCLUDES(mutex_);
  void step(std::optional<Stream> caller, bool urgent);
  /// `mark_devices` with no failure or wait, if an external stream holds the epochs up and no such event is unfinished.
  void cover_external_streams() PAGEWELL_UNLOCKED;
  KnownDevice& device_of(Driver& owner) PAGEWELL_REQUIRES(mutex_);
  KnownStream& stream_of(KnownDevice& device, StreamRef stream) PAGEWELL_REQUIRES(mutex_);
  void list_streams(KnownDevice& device) PAGEWELL_REQUIRES(mutex_);
  void identify(KnownDevice& device, Stream handle, KnownStream& stream) PAGEWELL_REQUIRES(mutex_);
  void mark(KnownDevice& device, Stream handle, Epoch epoch) noexcept PAGEWELL_REQUIRES(mutex_);
  void mark_default_stream(KnownDevice& device, Epoch epoch) PAGEWELL_REQUIRES(mutex_);
  void end_epoch(std::optional<Stream> caller) PAGEWELL_REQUIRES(mutex_);
  [[nodiscard]] bool held_up() const PAGEWELL_REQUIRES(mutex_);
  static void poll_ended(KnownDevice& device) noexcept;
  void poll() noexcept PAGEWELL_REQUIRES(mutex_);
  void update_passed() noexcept PAGEWELL_REQUIRES(mutex_);
  bool any_stream_captures(std::optional<Stream> caller) PAGEWELL_REQUIRES(mutex_);

  const bool asynchronous_;
  const bool record_all_waits_;
  Captures* captures_;
  std::atomic<Epoch> now_{1};
  std::atomic<Epoch> passed_;
  std::atomic<std::uint64_t> event_calls_{0};
  std::atomic<std::uint64_t> host_waits_{0};

  Mutex mutex_;  // It is held across event calls, but never while waiting for the device.
  std::list<KnownDevice> devices_ PAGEWELL_GUARDED_BY(mutex_);  // The heap's own comes first.
  std::vector<Captures*> peer_captures_ PAGEWELL_GUARDED_BY(mutex_);
  /// The latest epoch to end for all streams. No later one may pass, since the listers may have had more by its end.
  Epoch fenced_ PAGEWELL_GUARDED_BY(mutex_) = 0;
  std::size_t credit_ PAGEWELL_GUARDED_BY(mutex_) = 0;  // How many streams `tick` may ask.
};

}  // namespace pagewell
