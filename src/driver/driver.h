// What the heap needs from one device.
//
// A *page* is a piece of physical memory with no address. A *reservation* is a range of addresses with no memory.
// A *mapping* puts one whole page at one place in a reservation.
//
// Every call may come from any thread. A call that fails throws `Error` and has changed nothing; exhaustion is
// `Code::out_of_memory`. No memory call waits for queued work: ordering is the caller's job. The heap makes no call
// under its bookkeeping lock.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "base/error.h"
#include "base/heap_lock.h"
#include "base/units.h"
#include "base/use_table.h"
#include "driver/copier.h"
#include "driver/guard.h"
#include "driver/sharer.h"
#include "driver/watch.h"

namespace pagewell {

enum class PageHandle : std::uint64_t {};
enum class Event : std::uintptr_t {};
enum class Stream : std::uintptr_t {};  // The vendor's handle. Zero is the default stream.

struct StreamIdentity {
  std::uint64_t serial = 0;  // Differs between streams that have had the same handle.
  bool blocking = false;     // It and the default stream wait for each other.
};

struct Capabilities {
  Bytes alignment;                // Of every block. A power of two, like both page sizes.
  Bytes small_page;               // The least that can be mapped.
  Bytes large_page;               // Large enough for driver calls not to matter. May equal `small_page`.
  Bytes largest_reservation;      // A multiple of `large_page`.
  bool aliasing;                  // One page may have several mappings at once.
  bool asynchronous;              // Streams queue work. If not, every event has always finished.
  bool overcommits;               // Pages cost nothing until written, so their sum may pass the device's total.
  bool host_pages = false;        // It has `create_on_host`. Without `aliasing`, such pages differ only in name.
  bool record_all_waits = false;  // It has no event for a whole device.
  Bytes padding{};                // Kernels may touch this much past what was asked for.
  Bytes giant_page{};             // If not zero, a third size, which makes large regions quicker to pause and resume.
  Bytes giant_from{};             // What a region holds before it gets any.

  [[nodiscard]] constexpr Bytes largest_page() const { return giant_page > large_page ? giant_page : large_page; }

  [[nodiscard]] constexpr Bytes block_size(Bytes requested) const { return round_up(requested + padding, alignment); }
};

class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  virtual ~Driver() = default;

  /// For messages: "cuda:0", "cpu".
  [[nodiscard]] virtual std::string name() const = 0;
  /// Names the physical device, alike in every process and container that can use it.
  [[nodiscard]] virtual std::string uuid() const { return name(); }
  [[nodiscard]] virtual Capabilities capabilities() const = 0;
  virtual DeviceMemory memory() PAGEWELL_UNLOCKED = 0;
  /// `Code::unavailable` if the device has no contents to copy.
  virtual Copier& copier() = 0;
  virtual Sharer& sharer() { throw Error{Code::unavailable, "pagewell cannot share the memory of ", name(), "."}; }
  /// Null if the driver sees only the heap's own calls.
  virtual Watch* watch() { return nullptr; }
  virtual Guard& guard() {
    static Guard blind;
    return blind;
  }
  /// Holds the process's work, so that pages can be replaced under live blocks unasked. Null while anything may use
  /// them past it. It takes `aliasing`.
  virtual Door* safe_point() { return nullptr; }
  /// When addresses were last used, from the first call on. Null if the driver cannot know.
  virtual UseTable* uses() { return nullptr; }

  /// `size` is a multiple of `large_page`, and the result is aligned to `large_page`.
  virtual Address reserve(Bytes size) PAGEWELL_UNLOCKED = 0;
  /// Takes exactly one reservation, with nothing mapped in it.
  virtual void unreserve(Range reservation) PAGEWELL_UNLOCKED = 0;

  /// `size` is one of the page sizes.
  virtual PageHandle create(Bytes size) PAGEWELL_UNLOCKED = 0;
  /// A page in host memory, which the device uses over its link. It is mapped and released like any other.
  virtual PageHandle create_on_host(Bytes /*size*/) { throw Error{Code::unavailable, name(), " has no host pages."}; }
  /// The page has no mapping left.
  virtual void release(PageHandle page) PAGEWELL_UNLOCKED = 0;

  /// Maps `pages`, each `page_size` long, end to end from `start`: unmapped addresses of one reservation, aligned to
  /// `page_size` or to `large_page`. They are usable on return, by granted peers too. A page that had no mapping has
  /// unknown contents, except that with `aliasing` a host page keeps them.
  virtual void map(Address start, Bytes page_size, std::span<const PageHandle> pages) PAGEWELL_UNLOCKED = 0;
  /// Removes whole, adjacent mappings of one reservation. No unfinished work uses them.
  virtual void unmap(Range range) PAGEWELL_UNLOCKED = 0;

  /// Lets the same vendor's device number `peer` use the ranges in `mapped` and every later mapping. A failed call
  /// may have granted some.
  virtual void grant(int peer, std::span<const Range> mapped) PAGEWELL_UNLOCKED = 0;

  virtual Event create_event() PAGEWELL_UNLOCKED = 0;
  /// The event need not have finished.
  virtual void destroy_event(Event event) PAGEWELL_UNLOCKED = 0;
  /// Makes `event` stand for the work queued on `stream` so far. `Code::wrong_state` if the stream is capturing.
  virtual void record(Event event, Stream stream) PAGEWELL_UNLOCKED = 0;
  /// The same for every stream of the device, destroyed ones included. Not during a capture.
  virtual void record_all(Event event) PAGEWELL_UNLOCKED = 0;
  virtual bool finished(Event event) PAGEWELL_UNLOCKED = 0;
  /// Blocks the calling thread until the event has finished.
  virtual void wait_on_host(Event event) PAGEWELL_UNLOCKED = 0;

  /// Whether work queued on `stream` now would join a graph, or would break a capture.
  virtual bool capturing(Stream stream) PAGEWELL_UNLOCKED = 0;
  /// True only if all the work queued on `stream` has finished. It spares an event, so a driver may always say no.
  /// `Code::wrong_state` if the stream is capturing.
  virtual bool idle(Stream /*stream*/) { return false; }
  /// The default suits a vendor that finishes a stream's work before destroying it, and whose default stream is like
  /// any other. `Code::wrong_state` if the stream is capturing.
  virtual StreamIdentity identify(Stream /*stream*/) { return {}; }
};

}  // namespace pagewell
