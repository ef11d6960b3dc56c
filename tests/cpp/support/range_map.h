// Values over disjoint ranges of addresses.
#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "base/units.h"

namespace pagewell::testing {

constexpr bool overlap(Range a, Range b) { return std::max(a.start, b.start) < std::min(a.end(), b.end()); }

inline Bytes total_size(const std::vector<Range>& ranges) {
  Bytes sum{};
  for (const Range range : ranges) sum += range.size;
  return sum;
}

template <class Value>
class RangeMap {
 public:
  void erase(Range range) {
    const auto first = split(range.start);
    pieces_.erase(first, split(range.end()));
  }

  void assign(Range range, Value value) {
    erase(range);
    pieces_.emplace(range.start, Piece{range.end(), std::move(value)});
  }

  /// Lets `change` alter the values inside `range`, and none outside it.
  template <class Change>
  void update(Range range, const Change& change) {
    const auto last = split(range.end());
    for (auto piece = split(range.start); piece != last; ++piece) change(piece->second.value);
  }

  /// Calls `look(part, value)` for the parts of `range` that have a value.
  template <class Look>
  void visit(Range range, const Look& look) const {
    auto piece = pieces_.upper_bound(range.start);
    if (piece != pieces_.begin() && std::prev(piece)->second.end > range.start) --piece;
    for (; piece != pieces_.end() && piece->first < range.end(); ++piece) {
      const Address start = std::max(piece->first, range.start);
      look(Range{start, std::min(piece->second.end, range.end()) - start}, piece->second.value);
    }
  }

  /// How much of `range` has a value that `accept` accepts.
  template <class Accept>
  [[nodiscard]] Bytes measure(Range range, const Accept& accept) const {
    Bytes sum{};
    visit(range, [&](Range part, const Value& value) { sum += accept(value) ? part.size : 0_B; });
    return sum;
  }

  [[nodiscard]] bool touches(Range range) const {
    return measure(range, [](const Value&) { return true; }) != 0_B;
  }

  [[nodiscard]] bool is(Range range, const Value& wanted) const {
    return measure(range, [&](const Value& value) { return value == wanted; }) == range.size;
  }

  /// The pieces in order, with equal neighbours joined.
  [[nodiscard]] std::vector<std::pair<Range, Value>> runs() const {
    std::vector<std::pair<Range, Value>> runs;
    for (const auto& [start, piece] : pieces_) {
      if (!runs.empty() && runs.back().first.end() == start && runs.back().second == piece.value) {
        runs.back().first.size += piece.end - start;
      } else {
        runs.emplace_back(Range{start, piece.end - start}, piece.value);
      }
    }
    return runs;
  }

 private:
  struct Piece {
    Address end;
    Value value;
  };

  /// The first piece that starts at or after `at`, once none straddles it.
  auto split(Address at) {
    const auto next = pieces_.lower_bound(at);
    if (next == pieces_.begin() || std::prev(next)->second.end <= at) return next;
    Piece& head = std::prev(next)->second;
    return pieces_.emplace_hint(next, at, Piece{std::exchange(head.end, at), head.value});
  }

  std::map<Address, Piece> pieces_;
};

}  // namespace pagewell::testing
