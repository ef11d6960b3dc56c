// What the gate and the heap offer each other. They are separate libraries, each with its own C++ runtime, so only
// plain values and interfaces pass between them, and no call throws. Any thread may call.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "base/barrier.h"
#include "base/units.h"
#include "base/use_table.h"

namespace pagewell::gate {

/// Rises with every change to this file. Libraries that disagree leave each other alone.
inline constexpr int interface_version = 4;

/// The driver's. Zero is the default stream.
enum class StreamHandle : std::uintptr_t {};

/// A stream of the primary context, in whose order memory is allocated or freed.
struct Order {
  StreamHandle stream{};
  bool lasting = true;  // It is never destroyed.
};

using IpcHandle = std::array<char, 64>;
/// The start of each handle that the heap makes.
inline constexpr std::array<char, 8> ipc_magic{'p', 'a', 'g', 'e', 'w', 'e', 'l', 'l'};

/// The heap has already printed the reason for a failure, since the driver's results carry none.
enum class Outcome : std::uint8_t { done, not_ours, out_of_memory, refused };

struct Gate {
  int version;
  /// The real driver's, or null.
  void* (*driver_symbol)(const char* name);
  /// Has the gate find the heap's `Client`. False if it cannot.
  bool (*connect)();

  /// Whether the gate saw the stream made, in the device's primary context. If so it is listed from now on.
  bool (*follow)(int device, StreamHandle stream);
  /// The streams of that context that have had work or are followed, apart from the default one. Each stays alive until
  /// `Client::stream_ends` has returned for it. `visit` must not call the gate.
  void (*list_streams)(int device, void (*visit)(void* state, StreamHandle stream, bool blocking), void* state);
  /// A number that changes if work has gone to a stream that cannot be listed, such as a thread's own.
  std::uint64_t (*unlisted_work)();

  /// How many graphs are being captured, on all devices.
  const std::atomic<int>* captures;
  /// False if one is on that device. Otherwise none begins there until `release_captures`.
  bool (*hold_captures)(int device);
  void (*release_captures)(int device);

  /// Every call that queues work, starts a capture or needs mapped memory passes through it.
  Door* (*door)();
  /// Whether the program has made a context beside the primary ones, and not destroyed it.
  bool (*has_own_contexts)();

  /// From now on, a call that names one of these addresses goes to `Client::touch` first. They replace the device's
  /// earlier ones, and do not overlap. False if the host is out of memory.
  bool (*watch)(int device, std::span<const Range> ranges);
  /// From the first call on, the table notes what each call names, and one that names a watched address first goes to
  /// `Client::spilled_use`. Null if the host is out of memory.
  UseTable* (*uses)();
  /// Returns once the calls that began before it have queued their work.
  void (*await_calls)();

  /// The device memory that each library has taken from the driver itself.
  void (*list_libraries)(int device, void (*visit)(void* state, const char* name, Bytes size), void* state);
  /// While it is on, this thread's allocations go to the driver whatever the options say. Returns the earlier setting.
  bool (*pass_through)(bool on);
};

struct Client {
  int version;
  /// Whether anything could be paused.
  bool (*has_regions)();
  Outcome (*touch)(std::span<const Address> addresses);
  void (*spilled_use)();
  void (*stream_ends)(int device, StreamHandle stream);
  /// The program is about to destroy the device's primary context. True if that ends a heap.
  bool (*device_resets)(int device);

  /// The block is ready for that stream.
  Outcome (*allocate)(int device, Bytes size, Order order, Address* address);
  /// Nothing uses the block any more, apart from the work queued on that stream.
  void (*free)(int device, Address address, std::optional<Order> order);
  DeviceMemory (*memory)(int device, DeviceMemory whole);
  Outcome (*grant)(int device, int peer);
  /// Waits for the process's turn, and has neighbours page out `size` and more until `retry` returns true.
  void (*make_room)(int device, Bytes size, bool (*retry)(void* state), void* state);
  /// Something that the heap cannot follow may map these pages, so they must not move. `recall` comes first, and
  /// outside the door.
  void (*expose)(Range range);
  void (*recall)(Range range);

  /// The block on the heap's pages, or the opened handle, that covers the address.
  std::optional<Range> (*find)(Address address);
  /// With `by_page`, an address that starts a page stands for that page and all blocks that start in it.
  Outcome (*make_handle)(Address address, bool by_page, IpcHandle* handle);
  Outcome (*open_handle)(int device, const IpcHandle& handle, Address* address);
  Outcome (*close_handle)(Address address);
};

/// The functions, with no parameter, through which each library gives the other a pointer to its table.
inline constexpr const char* gate_symbol = "pagewell_gate";
inline constexpr const char* client_symbol = "pagewell_gate_client";

}  // namespace pagewell::gate
