// Looks through a pickle before Python loads it.
//
// Refusing classes is not enough: a few bytes of plain data can make the unpickler fill gigabytes (a huge memo index),
// overflow the C stack (a deep tuple as a key) or hash for years (a key that holds one tuple many times over).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pagewell::replay {

class PickleScreen {
 public:
  static constexpr std::uint8_t max_depth = 32;
  static constexpr std::uint64_t max_containers = 80'000'000;
  static constexpr std::uint64_t max_memo = 2 * max_containers;
  static constexpr std::uint64_t max_stack = 1'000'000;  // Python's pickler adds to containers 1,000 at a time.
  static constexpr std::uint64_t max_string = 16U << 20U;

  /// Takes the next bytes, cut anywhere, and says whether the pickle is complete. `Code::invalid_argument` unless it
  /// is, within the limits, plain data with scalar keys.
  bool feed(std::string_view bytes);

 private:
  /// The length of the opcode at the start of `rest`, or zero if some of it is yet to come.
  std::size_t take(std::string_view rest);
  void apply(unsigned char opcode, std::uint64_t argument);

  void push(std::uint8_t depth);
  void push_container();
  /// Moves the top `count` values into the container beneath them.
  void fill(std::size_t count, bool keyed);
  void make_tuple(std::size_t count);
  void remember(std::uint64_t index);
  /// Drops the newest mark, and counts the values above it.
  std::size_t pop_mark();
  void need(std::size_t count) const;

  std::string unread_;
  // The unpickler's stack and memo, with each value's depth in its place. Scalars have depth zero.
  std::vector<std::uint8_t> stack_;
  std::vector<std::uint8_t> memo_;
  std::vector<std::size_t> marks_;
  std::uint64_t frame_left_ = 0;
  std::uint64_t containers_ = 0;
  bool complete_ = false;
};

}  // namespace pagewell::replay
