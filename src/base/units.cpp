#include "base/units.h"

#include <array>
#include <cinttypes>
#include <cstdio>
#include <ostream>

namespace pagewell {

std::ostream& operator<<(std::ostream& out, Bytes size) {
  if (size < 1_KiB) return out << raw(size) << " B";
  constexpr std::array names{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  double value = static_cast<double>(raw(size)) / 1024;
  for (; value >= 1024; ++unit) value /= 1024;
  std::array<char, 32> text{};
  (void)std::snprintf(text.data(), text.size(), "%.2f %s", value, names.at(unit));
  return out << text.data();
}

std::ostream& operator<<(std::ostream& out, Address address) {
  std::array<char, 32> text{};
  (void)std::snprintf(text.data(), text.size(), "0x%" PRIxPTR, raw(address));
  return out << text.data();
}

}  // namespace pagewell
