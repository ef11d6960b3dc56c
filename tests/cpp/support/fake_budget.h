#pragma once

#include <utility>

#include "heap/budget.h"
#include "support/fake_machine.h"

namespace pagewell::testing {

/// A cap, part of which a neighbour holds until it is asked. An injected fault makes `take` refuse what `room` offered,
/// as when another process gets there first.
class FakeBudget final : public Budget {
 public:
  explicit FakeBudget(FakeMachine& machine) : machine_{machine} {}

  bool take(Bytes size) override {
    if (size > room() || machine_.fails_now()) return false;
    taken += size;
    return true;
  }
  void give(Bytes size) noexcept override { taken -= size; }
  Bytes room() override { return excess(cap, taken + neighbour); }
  std::string refusal(Bytes size) override { return concat("the budget has no room for ", size); }
  bool capped() override { return true; }
  bool ask_neighbours(Bytes /*size*/) override { return std::exchange(neighbour, 0_B) != 0_B; }
  std::string neighbours() override { return concat(" A neighbour holds ", neighbour, "."); }
  void note_paused(Bytes total) noexcept override { paused = total; }

  Bytes cap{};
  Bytes neighbour{};
  Bytes taken{};
  Bytes paused{};

 private:
  FakeMachine& machine_;
};

}  // namespace pagewell::testing
