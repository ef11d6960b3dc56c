// The arithmetic of sharing a device: who may take what, who goes first, and who waits in vain. No files, no clock.
//
// A group *commits* the larger of what it holds and the unlent part of its reservation. Nothing is granted that would
// take the groups' commitments together past the device's total. While nothing is promised to anybody, the driver
// decides and the total binds nobody.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ledger/claim.h"

namespace pagewell::ledger {

inline constexpr Bytes unlimited{std::uint64_t{1} << 62U};

/// One device, as one process sees it.
struct Shares {
  Claim mine;
  std::vector<Claim> others;
  bool overcommits = false;  // Then a resume's grant promises nothing, and only reservations make the total bind.

  /// What `claims` may commit together.
  [[nodiscard]] Bytes capacity(std::span<const Claim> claims) const;
  /// How much more this process may hold. Given what the device has `free`, it also leaves the others' reservations
  /// whole against memory that no heap counts.
  [[nodiscard]] Bytes room(std::optional<Bytes> free = {}) const;
  /// The same, if other groups held nothing.
  [[nodiscard]] Bytes room_under_own_cap() const;
  /// What other groups have been promised and do not hold yet.
  [[nodiscard]] Bytes owed_to_others() const;
  /// Whether `mine` may become `wish`, behind the processes that began to wait earlier.
  [[nodiscard]] bool admit(const Claim& wish) const;
  /// The processes whose idle pages would give this one more room.
  [[nodiscard]] std::vector<Claim> worth_asking(std::optional<Bytes> free) const;

  /// Why `room` is less than `size`. It completes "Tried to allocate 2 GiB, but ...".
  [[nodiscard]] std::string shortage(Bytes size) const;
  /// A sentence, with a space before it, that names the others. Empty if there are none.
  [[nodiscard]] std::string neighbours(const std::function<bool(const Claim&)>& is_stopped) const;
};

std::vector<Claim> with(std::vector<Claim> claims, const Claim& one);
Bytes committed(std::span<const Claim> claims);
/// Whether the group of `claim`, with its members among `rest`, keeps to the claim's cap.
bool within_cap(const Claim& claim, const std::vector<Claim>& rest);

/// The waiting processes whose only hope is each other, or who have none, in the order of their tickets.
std::vector<Claim> deadlocked(std::span<const Shares> devices);

}  // namespace pagewell::ledger
