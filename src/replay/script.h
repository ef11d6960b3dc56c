// What one device's history comes to: its blocks, and the order in which they come and go.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/mix.h"
#include "base/random.h"
#include "base/units.h"
#include "driver/driver.h"

namespace pagewell::replay {

struct Block {
  Bytes size{};
  Stream stream{};
  std::uint64_t pool = 0;  // Zero is the general heap.
};

struct Step {
  enum class Kind : std::uint8_t {
    allocate,      // The value is an index into the blocks. The block's pool is made if need be.
    free,          // Likewise.
    reserve,       // The recorded reserve changes by the value.
    release_pool,  // The value is the pool.
    mark,          // Keeps the state for `Player::marks`.
  };

  Kind kind{};
  std::int64_t value = 0;
};

struct Script {
  std::vector<Block> blocks;
  std::vector<Step> steps;
  std::size_t prologue = 0;  // This many steps make the state before the first event. Samples count from there.
  Bytes reserved{};          // As recorded, before the first step.
};

/// Pairs allocations with frees by their recorded addresses.
///
/// A snapshot holds the state at the end and the newest events. A block is older than those events if it is freed in
/// them, or live at the end, with no allocation before.
class ScriptWriter {
 public:
  static constexpr std::size_t max_streams = 1024;

  struct Tally {
    std::uint64_t allocations = 0;
    std::uint64_t frees = 0;
    std::uint64_t lost_allocations = 0;  // What the other events imply, and the trace lacks.
    std::uint64_t lost_frees = 0;
    std::uint64_t older_blocks = 0;
    std::uint64_t older_bytes = 0;
    std::uint64_t streams = 0;
  };

  void allocate(Address address, const Block& block);
  /// Does nothing, and says so, if no event has named the address. `add_older` can then describe its block.
  bool free(Address address);
  void add_older(Address address, const Block& block);
  void add(const Step& step) { script_.steps.push_back(step); }

  // After the last event.

  /// A block of the final state.
  void keep(Address address, const Block& block);
  /// The final state may lack this block, though no event freed it.
  void excuse(Address address);
  Tally finish(Bytes reserved);
  Script take() { return std::move(script_); }

 private:
  struct Place {
    std::optional<std::int64_t> live;  // The block's index.
    bool excused = false;
  };

  struct Hash {
    std::uint64_t seed;  // Random, or a file could be made whose addresses all collide.
    std::size_t operator()(Address address) const { return mix(raw(address) ^ seed); }
  };

  std::int64_t number(Block block);

  Script script_;
  Tally tally_;
  std::unordered_map<Address, Place, Hash> places_{0, Hash{random_number()}};  // Every address seen so far.
  std::map<Address, std::int64_t> older_;
  std::map<Stream, Stream> streams_;  // Numbered from zero as they come.
};

}  // namespace pagewell::replay
