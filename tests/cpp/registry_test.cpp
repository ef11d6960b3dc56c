// The process's heaps, and what a fork does to them.
#include "heap/registry.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <span>
#include <thread>

#include "support/child.h"
#include "support/testbed.h"

namespace pagewell::testing {
namespace {

constexpr Device host{};

std::span<char> filled(Bytes size, char value) {
  const std::span bytes{static_cast<char*>(to_pointer(open_heap(host).allocate({.size = size}))), raw(size)};
  std::ranges::fill(bytes, value);
  return bytes;
}

bool holds(std::span<const char> bytes, char value) {
  return std::string_view{bytes.data(), bytes.size()}.find_first_not_of(value) == std::string_view::npos;
}

TEST(Registry, GivesEveryThreadTheSameHeap) {
  std::array<std::future<Heap*>, 8> threads;
  for (auto& thread : threads) thread = std::async(std::launch::async, [] { return &open_heap(host); });
  for (auto& thread : threads) EXPECT_EQ(thread.get(), &open_heap(host));
  EXPECT_EQ(find_heap(host), &open_heap(host));
  EXPECT_EQ(std::ranges::count(open_devices(), host), 1);
}

TEST(Registry, RefusesDevicesThatDoNotExist) {
  for (const Device device : {Device{DeviceKind::host, 1}, Device{DeviceKind::cuda, -1},
                              Device{DeviceKind::cuda, max_devices - 1}, Device{DeviceKind::cuda, max_devices}}) {
    EXPECT_THAT([&] { open_heap(device); }, fails_with(Code::unavailable));
    EXPECT_EQ(find_heap(device), nullptr);
  }
}

TEST(Fork, TheChildsWritesFreesAndTrimsStayInTheChild) {
  Heap& heap = open_heap(host);
  const std::span block = filled(3_MiB, 'p');
  EXPECT_EQ(status_of(start_child([&] {
              if (!holds(block, 'p')) return false;
              std::ranges::fill(block, 'c');
              heap.free(to_address(block.data()));
              heap.trim();
              return holds(filled(5_MiB, 'd'), 'd');
            })),
            0);
  EXPECT_TRUE(holds(block, 'p'));
  heap.free(to_address(block.data()));
}

TEST(Fork, TheParentsWritesFreesAndTrimsStayInTheParent) {
  Heap& heap = open_heap(host);
  const std::span block = filled(3_MiB, 'p');
  std::array<int, 2> go{};
  ASSERT_EQ(pipe(go.data()), 0);
  const pid_t child = start_child([&] {
    char signal = 0;
    return read(go[0], &signal, 1) == 1 && holds(block, 'p');
  });
  std::ranges::fill(block, 'q');
  heap.free(to_address(block.data()));
  heap.trim();
  EXPECT_EQ(write(go[1], "", 1), 1);
  EXPECT_EQ(status_of(child), 0);
  for (const int end : go) close(end);
}

TEST(Fork, LeavesNoLockHeldWhileOtherThreadsAllocate) {
  Heap& heap = open_heap(host);
  // Warm, so that the threads are inside the heap's lock and never inside malloc's, which sanitizers leave held.
  heap.free(heap.allocate({.size = 1_MiB}));
  const auto churn = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) heap.free(heap.allocate({.size = 4_KiB}));
  };
  const std::array threads{std::jthread{churn}, std::jthread{churn}};
  for (int i = 0; i < 30; ++i) {
    ASSERT_EQ(status_of(start_child([&] {
                const bool usable = holds(filled(4_KiB, 'c'), 'c');
                heap.check();
                return usable && !open_devices().empty();
              })),
              0);
  }
}

}  // namespace
}  // namespace pagewell::testing
