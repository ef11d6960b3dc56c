// Sizes as people write them: "20GiB", "20 gb", or a number of bytes. GB is decimal. GiB is binary, and so is a bare G,
// as in Docker and Slurm.
//
// Anything else is `Code::invalid_argument`, whose message begins with `what`, such as "the budget".
#pragma once

#include <string_view>

#include "base/units.h"

namespace pagewell {

/// At least 2 MiB: a smaller number has lost its unit.
Bytes parse_size(std::string_view text, std::string_view what);

/// A size, or a share of a device such as "40%".
struct Amount {
  Bytes size{};
  double percent = 0;  // If `size` is zero.

  /// Never zero.
  [[nodiscard]] Bytes of(Bytes total) const;
  friend bool operator==(const Amount&, const Amount&) = default;
};

Amount parse_amount(std::string_view text, std::string_view what = "the budget");

}  // namespace pagewell
