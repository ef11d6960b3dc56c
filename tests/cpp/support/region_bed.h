#pragma once

#include <string>
#include <vector>

#include "region/regions.h"
#include "support/testbed.h"

namespace pagewell::testing {

/// Regions over a testbed's heap and a second device's.
struct RegionBed : Testbed {
  explicit RegionBed(Capabilities capabilities = pausable_capabilities, Bytes total = 1_MiB)
      : Testbed{capabilities, total}, second_device{machine, 1, capabilities, total} {}

  Range in(const RegionSettings& settings, Bytes size, Tag tag, Stream stream = {}, PoolId from = {}) {
    const Request request{.size = size, .stream = {stream}, .pool = from, .region = regions.define(settings).id};
    const Range block{heap->allocate(request), size};
    device.write({0, stream}, block, tag);
    return block;
  }

  TagStats of(const std::string& tag) { return regions.stats(&*heap).at(tag); }

  FakeDevice second_device;
  Heap second{second_device.open_driver()};
  Regions regions{[this] { return std::vector{&*heap, &second}; }};
};

}  // namespace pagewell::testing
