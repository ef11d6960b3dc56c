// pagewell._core.replay: the parts of `pagewell replay` that are too slow in Python.
#include <nanobind/nanobind.h>

#include <chrono>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "parts.h"
#include "replay/pickle_screen.h"
#include "replay/player.h"

namespace nb = nanobind;

namespace pagewell::replay {
namespace {

constexpr std::chrono::milliseconds turn{50};  // Python handles Ctrl-C and draws progress between turns.

template <class Row>
std::vector<Row> rows(const nb::bytes& bytes) {
  if (bytes.size() % sizeof(Row) != 0) throw Error{Code::invalid_argument, "an array ends in the middle of a row"};
  std::vector<Row> result(bytes.size() / sizeof(Row));
  if (!result.empty()) std::memcpy(result.data(), bytes.data(), bytes.size());
  return result;
}

nb::list tuples(const std::vector<Sample>& samples) {
  nb::list result;
  for (const Sample& s : samples) result.append(nb::make_tuple(s.step, raw(s.live), raw(s.reserved), raw(s.held)));
  return result;
}

void bind(const nb::module_& module) {
  nb::class_<PickleScreen>(module, "PickleScreen")
      .def(nb::init<>())
      .def("feed", [](PickleScreen& screen, const nb::bytes& bytes) { return screen.feed(bindings::text_of(bytes)); });

  nb::class_<Player>(module, "Player")
      .def("__init__",
           [](Player* player, const nb::bytes& blocks, const nb::bytes& steps, std::size_t prologue,
              std::uint64_t reserved, std::size_t points, bool ascend) {
             new (player) Player{{rows<Block>(blocks), rows<Step>(steps), prologue, Bytes{reserved}},
                                 points,
                                 ascend ? ascend_capabilities() : cuda_capabilities};
           })
      .def("spill_past", [](Player& player, std::uint64_t budget) { player.spill_past(Bytes{budget}); })
      .def(
          "advance", [](Player& player) { return player.advance(turn); }, bindings::Unlocked{})
      .def("curve", [](const Player& player) { return tuples(player.curve()); })
      .def("marks", [](const Player& player) { return tuples(player.marks()); })
      .def("peak_held", [](const Player& player) { return raw(player.heap().stats().highest_held_bytes); })
      .def("peak_spilled", [](const Player& player) { return player.heap().stats().spilled_bytes.peak; })
      .def("driver_calls", [](const Player& player) { return player.heap().stats().driver_calls; });
}

const bindings::Part part{[](nb::module_& core) { bind(core.def_submodule("replay")); }};

}  // namespace
}  // namespace pagewell::replay
