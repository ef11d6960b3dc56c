// pagewell._core.ledger: budgets, waiting for other processes, and reading the ledgers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "base/host_memory.h"
#include "device.h"
#include "parts.h"
#include "runtime/budgets.h"
#include "runtime/waiting.h"
#include "signals.h"

namespace pagewell::bindings {
namespace {

using namespace nb::literals;
using namespace ledger;

using Gpu = std::tuple<int, std::string, std::uint64_t>;  // Its index, UUID and total.

DeviceFacts facts_of(const Gpu& gpu) { return {.uuid = std::get<1>(gpu), .total = Bytes{std::get<2>(gpu)}}; }

/// Another process's text need not be UTF-8.
nb::object decoded(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void reserve(const std::string& kind, std::optional<int> index, const std::optional<nb::bytes>& budget,
             const std::optional<Gpu>& gpu) {
  const Device device = device_named(kind, index.value_or(0));
  const std::optional amount = budget ? std::optional{parse_amount(text_of(*budget))} : std::nullopt;
  const nb::gil_scoped_release unlocked;
  std::optional<Expected> expected;
  if (device.kind == DeviceKind::host) expected = {.index = 0, .facts = host_facts()};
  if (gpu) expected = {.index = std::get<0>(*gpu), .facts = facts_of(*gpu)};
  set_budget(device.kind, index, amount, expected);
}

void check_fit(const nb::bytes& budget, const std::optional<Gpu>& gpu) {
  const Amount amount = parse_amount(text_of(budget));
  const nb::gil_scoped_release unlocked;
  Member member{gpu ? facts_of(*gpu) : host_facts(), true, new_identity()};
  member.reserve(amount.of(member.device().total), new_identity());
}

nb::dict describe(const ProcessInfo& info) {
  nb::dict described;
  described["name"] = decoded(info.name);
  described["uid"] = info.uid;
  described["rank"] = info.rank;
  described["slurm_job"] = decoded(info.slurm_job);
  described["pod"] = decoded(info.pod);
  return described;
}

nb::dict describe(const Counters& counters) {
  using Seconds = std::chrono::duration<double>;
  nb::dict described;
  described["out_of_memory_errors"] = counters.out_of_memory_errors;
  described["pauses"] = counters.pauses;
  described["resumes"] = counters.resumes;
  described["pause_seconds"] = Seconds{counters.pause_time}.count();
  described["resume_seconds"] = Seconds{counters.resume_time}.count();
  described["moved_out_bytes"] = raw(counters.moved_out);
  described["moved_in_bytes"] = raw(counters.moved_in);
  described["switches"] = counters.switches;
  described["wait_seconds"] = Seconds{counters.wait_time}.count();
  return described;
}

nb::dict describe(const Claim& claim, const LedgerFile& file) {
  Usage usage = file.usage(claim);
  if (usage.info.name.empty()) usage.info.name = claim.program();
  nb::dict regions;
  for (const auto& [tag, stats] : usage.tags) {
    regions[decoded(tag)] = nb::make_tuple(raw(stats.live_bytes), raw(stats.held_bytes), raw(stats.paused_bytes));
  }
  nb::dict libraries;
  for (const auto& [name, size] : usage.libraries) libraries[decoded(name)] = raw(size);
  nb::dict entry;
  entry["info"] = describe(usage.info);
  entry["counters"] = describe(file.counters(claim));
  entry["regions"] = regions;
  entry["libraries"] = libraries;
  nb::list orphans;
  for (const auto& [owner, range] : usage.orphans) {
    orphans.append(nb::make_tuple(owner, raw(range.start), raw(range.end())));
  }
  entry["orphans"] = orphans;
  entry["activity"] = activity_names.at(raw(usage.activity));
  entry["takes_turns"] = usage.takes_turns;
  for (const auto& [key, value] : {std::pair{"pid", claim.pid},
                                   {"pid_namespace", claim.pid_namespace},
                                   {"group", claim.group},
                                   {"ticket", claim.ticket},
                                   {"total", raw(claim.total)},
                                   {"reserved", raw(claim.reserved)},
                                   {"held", raw(claim.held)},
                                   {"cap", raw(claim.cap)},
                                   {"paused", raw(excess(claim.paused, usage.paged_out))},
                                   {"paged_out", raw(usage.paged_out)},
                                   {"live", raw(usage.live)},
                                   {"spilled", raw(usage.spilled)},
                                   {"peak_live", raw(usage.peak_live)},
                                   {"peak_held", raw(std::max(usage.peak_held, claim.held))},
                                   {"peak_spilled", raw(usage.peak_spilled)},
                                   {"idle", raw(std::min(usage.idle, claim.held))}}) {
    entry[key] = value;
  }
  return entry;
}

nb::dict read_ledgers() {
  nb::dict devices;
  const std::string folder = state_folder(Access::read);
  for (const std::string& uuid : LedgerFile::uuids(folder)) {
    LedgerFile file{folder, uuid, Access::read};
    const std::vector<Claim> claims = [&] {
      const nb::gil_scoped_release unlocked;
      return file.read().claims();
    }();
    nb::list entries;
    for (const Claim& claim : claims) {
      if (!claim.is_bare_loan()) entries.append(describe(claim, file));
    }
    devices[decoded(uuid)] = nb::make_tuple(raw(committed(claims)), entries);
  }
  return devices;
}

nb::dict read_counters() {
  nb::dict devices;
  const std::string folder = state_folder(Access::read);
  for (const std::string& uuid : LedgerFile::uuids(folder)) {
    LedgerFile file{folder, uuid, Access::read};
    devices[decoded(uuid)] = describe(file.counters());
  }
  return devices;
}

nb::dict read_process_info(std::uint64_t pid) {
  return describe([&] {
    const nb::gil_scoped_release unlocked;
    return process_info(pid);
  }());
}

struct HeldLock {
  std::optional<StartupLock> lock;
};

const Part ledger_part{[](nb::module_& core) {
  nb::module_ module = core.def_submodule("ledger");
  module.def(
      "check_budget", [](const nb::bytes& budget, const std::string& what) { parse_amount(text_of(budget), what); },
      "budget"_a, "what"_a = "the budget");
  module.def("check_fit", check_fit, "budget"_a, "gpu"_a.none());
  module.def("reserve", reserve, "kind"_a, "index"_a.none(), "budget"_a.none(), "gpu"_a.none());
  module.def(
      "withdraw", [](const std::string& kind) { withdraw_budgets(device_named(kind, 0).kind); }, "kind"_a, Unlocked{});
  module.def(
      "available", [](const std::string& kind, int index) { return raw(available(device_named(kind, index))); },
      "kind"_a, "index"_a, Unlocked{});
  module.def(
      "within_budget",
      [](const std::string& kind, int index, std::uint64_t free, std::uint64_t total) {
        const DeviceMemory mine =
            within_budget(device_named(kind, index), {.free = Bytes{free}, .total = Bytes{total}});
        return std::tuple{raw(mine.free), raw(mine.total)};
      },
      "kind"_a, "index"_a, "free"_a, "total"_a, Unlocked{});
  module.def(
      "uuid", [](const std::string& kind, int index) { return open_heap(device_named(kind, index)).driver().uuid(); },
      "kind"_a, "index"_a, Unlocked{});
  module.def("host", [] {
    const DeviceMemory memory = host_memory();
    return std::tuple{host_uuid(), raw(memory.total), raw(memory.total - std::min(memory.free, memory.total))};
  });
  module.def("read", read_ledgers);
  module.def("counters", read_counters);
  module.def("process_info", read_process_info, "pid"_a);

  nb::class_<HeldLock>(module, "StartupLock")
      .def(nb::init<>())
      .def(
          "acquire",
          [](HeldLock& held, const std::vector<std::string>& uuids, double seconds) {
            held.lock.emplace(uuids, interruptible(seconds));
          },
          "uuids"_a, "timeout"_a, Unlocked{})
      .def("release", [](HeldLock& held) { held.lock.reset(); });
}};

}  // namespace
}  // namespace pagewell::bindings
