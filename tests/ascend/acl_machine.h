// The state behind the stand-in for ACL, and the way in which each of its functions runs.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "acl_stand_in.h"

namespace pagewell::testing::acl {

inline constexpr int invalid_argument = 100000;
inline constexpr int uninitialised = 100001;
inline constexpr int repeated_init = 100002;
inline constexpr int invalid_parameter = 107000;
inline constexpr int invalid_device = 107001;
inline constexpr int no_context = 107002;
inline constexpr int foreign_stream = 107003;
inline constexpr int no_memory = 207001;
inline constexpr int internal_error = 507899;

inline constexpr int device_count = 2;
inline constexpr Bytes device_total = 1_GiB;
inline constexpr int relaxed_capture = 2;

struct Refusal {
  int code;
  const char* violation = nullptr;  // Null if a correct program may meet it.
};

inline void require(bool condition, const char* violation, int code = invalid_parameter) {
  if (!condition) throw Refusal{code, violation};
}

struct Page {
  int device = 0;
  Bytes size{};
  std::byte* bytes = nullptr;
  PageHandle witnessed{};
  bool mapped = false;
  bool freed = false;  // It goes with its mapping.
};

struct Reservation {
  Bytes size{};
  std::optional<int> device;
};

struct Work {
  std::function<void()> run;
  std::vector<Range> touches;
};

struct Queue {
  int device = 0;
  std::deque<Work> work;
  std::uint64_t done = 0;
  std::optional<std::vector<Work>> graph;  // While it captures.

  [[nodiscard]] std::uint64_t queued() const { return done + work.size(); }
  void run_until(std::uint64_t count) {
    for (; done < count; ++done, work.pop_front()) work.front().run();
  }
};

struct Marker {
  int device = 0;
  std::uint32_t flags = 0;
  std::shared_ptr<Queue> queue;  // Null until it is recorded.
  std::uint64_t count = 0;
  Event witnessed{};
};

struct Failure {
  int skip;
  int count;
  int code;
};

struct Machine {
  std::mutex mutex;
  bool initialised = false;
  std::set<int> open_devices;
  std::map<void*, Page> pages;
  std::map<Address, Reservation> reservations;
  std::map<Address, void*> mappings;
  std::map<void*, std::shared_ptr<Queue>> streams;  // A device's default stream is under its context.
  std::map<void*, Marker> events;
  std::map<void*, std::vector<Work>> graphs;
  std::uintptr_t last_handle = 0x1000;

  std::map<std::string, Failure> failures;
  std::string violations;
  Driver* witness = nullptr;
  Event whole_device{};  // The witness's.

  void* new_handle() { return to_pointer(Address{last_handle += 16}); }
  [[nodiscard]] Driver* witness_of(int device) const { return device == 0 ? witness : nullptr; }
  [[nodiscard]] bool capturing(int device) const;
};

inline Machine& machine = *new Machine;
inline thread_local int current_device = -1;
inline thread_local int capture_mode = 0;

inline void* context_of(int device) { return to_pointer(Address{0x100U + static_cast<unsigned>(device)}); }

/// For calls that a capture in its strictest mode forbids to every thread.
void require_no_strict_capture();

/// Calls `visit(bytes, size)` for each mapped part of `range` in turn.
void for_each_part(Range range, const std::function<void(std::byte*, std::size_t)>& visit);

enum class Needs : std::uint8_t { nothing, init, context };

/// Runs one of ACL's functions.
int call(const char* name, const std::function<void()>& body, Needs needs = Needs::context);

}  // namespace pagewell::testing::acl
