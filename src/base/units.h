// Sizes and addresses are types of their own, so that mixing them fails to compile.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <type_traits>

namespace pagewell {

enum class Bytes : std::uint64_t {};
enum class Address : std::uintptr_t {};  // Not a pointer: the host may be unable to read it.

template <class Unit>
  requires std::is_enum_v<Unit>
constexpr std::underlying_type_t<Unit> raw(Unit value) {
  return static_cast<std::underlying_type_t<Unit>>(value);
}

constexpr Bytes operator""_B(unsigned long long n) { return Bytes{n}; }
constexpr Bytes operator""_KiB(unsigned long long n) { return Bytes{n << 10U}; }
constexpr Bytes operator""_MiB(unsigned long long n) { return Bytes{n << 20U}; }
constexpr Bytes operator""_GiB(unsigned long long n) { return Bytes{n << 30U}; }

constexpr Bytes operator+(Bytes a, Bytes b) { return Bytes{raw(a) + raw(b)}; }
constexpr Bytes operator-(Bytes a, Bytes b) { return Bytes{raw(a) - raw(b)}; }
constexpr Bytes operator*(Bytes a, std::uint64_t n) { return Bytes{raw(a) * n}; }
constexpr Bytes operator/(Bytes a, std::uint64_t n) { return Bytes{raw(a) / n}; }
constexpr std::uint64_t operator/(Bytes a, Bytes b) { return raw(a) / raw(b); }
constexpr Bytes operator%(Bytes a, Bytes b) { return Bytes{raw(a) % raw(b)}; }
constexpr Bytes& operator+=(Bytes& a, Bytes b) { return a = a + b; }
constexpr Bytes& operator-=(Bytes& a, Bytes b) { return a = a - b; }
constexpr Address operator+(Address a, Bytes b) { return Address{raw(a) + raw(b)}; }
constexpr Bytes operator-(Address a, Address b) { return Bytes{raw(a) - raw(b)}; }

/// `a - b`, or zero where `b` is the larger.
constexpr Bytes excess(Bytes a, Bytes b) { return a > b ? a - b : 0_B; }

/// `unit` is a power of two, and `size` is far enough from 2^64 not to wrap.
constexpr Bytes round_up(Bytes size, Bytes unit) { return Bytes{(raw(size) + raw(unit) - 1) & ~(raw(unit) - 1)}; }

inline void* to_pointer(Address address) {
  return reinterpret_cast<void*>(raw(address));  // NOLINT(performance-no-int-to-ptr)
}
inline Address to_address(const void* pointer) { return Address{reinterpret_cast<std::uintptr_t>(pointer)}; }

struct Range {
  Address start{};
  Bytes size{};

  [[nodiscard]] constexpr Address end() const { return start + size; }
  [[nodiscard]] constexpr bool contains(Address address) const { return start <= address && address < end(); }
  [[nodiscard]] constexpr bool overlaps(Range other) const { return start < other.end() && other.start < end(); }
  friend constexpr bool operator==(const Range&, const Range&) = default;
};

struct DeviceMemory {
  Bytes free;
  Bytes total;
};

std::ostream& operator<<(std::ostream& out, Bytes size);       // "512 B", "1.50 GiB"
std::ostream& operator<<(std::ostream& out, Address address);  // "0x7f00a000"

}  // namespace pagewell
