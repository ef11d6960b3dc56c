// Times one heap in and out of the ledger by turns. bench_ledger.py compiles and loads this.
#include <chrono>
#include <iostream>
#include <optional>

#include "churn.h"
#include "driver/drivers.h"
#include "ledger/steward.h"

namespace {

using namespace pagewell;

constexpr std::size_t live_blocks = 4'096;
constexpr std::size_t round_length = 1'000'000;  // Long enough for the steward to publish.
constexpr int warm_rounds = 3;

std::unique_ptr<Driver> driver_named(std::string_view name) {
  if (name == "simulated") return open_simulated_driver(cuda_capabilities, 80_GiB);
  return name == "cpu" ? open_host_driver() : open_cuda_driver(0);
}

template <class Step>
double nanoseconds_each(std::size_t count, const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t index = 0; index < count; ++index) step(index);
  return std::chrono::duration<double, std::nano>{std::chrono::steady_clock::now() - start}.count() /
         static_cast<double>(count);
}

}  // namespace

/// Writes, for each of `pairs` rounds, the nanoseconds of one free and one allocation `without` and `with` the ledger.
/// `extra` gets the driver calls in 1,000 of them, and the nanoseconds of one update of the ledger.
extern "C" bool time_pairs(const char* device, int pairs, double* without, double* with, double* extra) try {
  Heap heap{driver_named(device)};
  Driver& driver = heap.driver();
  const Regions regions{[&] { return std::vector{&heap}; }};
  ledger::Member member{{driver.uuid(), driver.memory().total, driver.capabilities().overcommits}, true};
  member.attach(driver);
  member.reserve(driver.memory().total, ledger::new_identity());

  benchmarks::Churn churn{live_blocks};
  std::vector<Address> live(live_blocks);
  for (Address& block : live) block = heap.allocate({.size = Bytes{churn.size()}});
  const auto round = [&](bool in_ledger) {
    const auto replacements = churn.replacements(round_length);
    std::optional<ledger::Steward> steward;
    heap.set_budget(in_ledger ? &member : nullptr);
    if (in_ledger) steward.emplace(member, heap, regions);
    return nanoseconds_each(round_length, [&](std::size_t index) {
      const auto [slot, size] = replacements[index];
      heap.free(live[slot]);
      live[slot] = heap.allocate({.size = Bytes{size}});
    });
  };
  for (int warm = 0; warm < warm_rounds; ++warm) round(false);
  const std::uint64_t calls = heap.stats().driver_calls;
  for (int pair = 0; pair < pairs; ++pair) {
    for (const bool in_ledger : {pair % 2 == 0, pair % 2 != 0}) (in_ledger ? with : without)[pair] = round(in_ledger);
  }
  heap.set_budget(nullptr);
  extra[0] = static_cast<double>(heap.stats().driver_calls - calls) * 1000 / (2.0 * pairs * round_length);
  extra[1] = nanoseconds_each(
      10'000, [&](std::size_t index) { index % 2 == 0 ? (void)member.take(2_MiB) : member.give(2_MiB); });
  return true;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return false;
}
