#include "ledger/budgets.h"

#include <pthread.h>

#include <cstdlib>
#include <map>

#include "base/environment.h"
#include "base/fork.h"
#include "base/host_memory.h"
#include "heap/registry.h"
#include "ledger/steward.h"
#include "region/current.h"

namespace pagewell::ledger {
namespace {

/// A cache is a block or two for each layer, and each is padded and aligned.
constexpr Bytes rounding_allowance = 1_MiB;

constexpr int whole_kind = -1;
using Key = std::pair<DeviceKind, int>;

struct Setting {
  Amount amount;
  std::uint64_t group = 0;
};

struct Budgets {
  std::map<Key, Setting> settings;
  std::map<Key, std::unique_ptr<Member>> members;
};

// Never destroyed, like the heaps.
std::mutex budgets_mutex;
Budgets* budgets = nullptr;

/// `pagewell run` sets PAGEWELL_RUN_BUDGET to "GROUP BUDGET", so that its processes share one budget. One that was
/// given another PAGEWELL_BUDGET has its own.
std::optional<Setting> setting_in_environment() {
  const std::string text = environment_variable("PAGEWELL_BUDGET");
  if (text.empty()) return {};
  const std::string shared = environment_variable("PAGEWELL_RUN_BUDGET");
  const std::uint64_t group = std::strtoull(shared.c_str(), nullptr, 10);
  return Setting{parse_amount(text), shared == concat(group, " ", text) ? group : process_identity()};
}

std::optional<Setting> setting_for(Key device) {
  for (const Key& key : {device, Key{device.first, whole_kind}}) {
    if (const auto found = budgets->settings.find(key); found != budgets->settings.end()) return found->second;
  }
  return setting_in_environment();
}

void impose(Member& member, const std::optional<Setting>& setting) {
  if (setting) {
    member.reserve(setting->amount.of(member.device().total), setting->group);
  } else if (member.reserved() != 0_B) {
    member.reserve(0_B, 0);
  }
}

Member& admit(Key key, const DeviceFacts& facts) {
  const std::scoped_lock lock{budgets_mutex};
  const std::optional<Setting> setting = setting_for(key);
  auto& members = budgets->members;
  // CUDA may number the devices otherwise than was expected.
  if (members.contains(key) && members[key]->device().uuid != facts.uuid) members.erase(key);
  if (!members.contains(key)) members.emplace(key, std::make_unique<Member>(facts, setting.has_value()));
  Member& member = *members[key];
  if (member.reserved() == 0_B) impose(member, setting);
  return member;
}

void enter_ledger(Device device, Heap& heap) {
  Driver& driver = heap.driver();
  Member& member =
      admit({device.kind, device.index},
            {.uuid = driver.uuid(), .total = driver.memory().total, .overcommits = driver.capabilities().overcommits});
  const auto start_steward = [&member, &heap] { attempt([&] { new Steward{member, heap, process_regions()}; }); };
  heap.set_budget(&member);
  member.attach(driver, start_steward);
  start_steward();
}

[[gnu::constructor(ledger_budgets)]] void start() {
  budgets = new Budgets;
  on_opening(enter_ledger);
  const auto unlock = [] { budgets_mutex.unlock(); };
  pthread_atfork([] { budgets_mutex.lock(); }, unlock, unlock);
}

}  // namespace

DeviceFacts host_facts() { return {.uuid = host_uuid(), .total = host_memory().total, .overcommits = true}; }

void set_budget(DeviceKind kind, std::optional<int> index, std::optional<Amount> amount,
                const std::optional<Expected>& expected) {
  const std::scoped_lock lock{budgets_mutex};
  auto& [settings, members] = *budgets;
  const auto concerned = [&](const Key& key) { return key.first == kind && index.value_or(key.second) == key.second; };
  const auto before = settings;
  if (amount) {
    Setting setting{*amount, process_identity()};
    attempt([&] {  // Repeating the command's budget does not ask for a second one.
      if (const auto given = setting_in_environment(); given && given->amount == *amount) setting = *given;
    });
    std::erase_if(settings, [&](const auto& entry) { return concerned(entry.first); });
    settings[{kind, index.value_or(whole_kind)}] = setting;
  }
  std::vector<Key> changed;
  try {
    if (expected && !members.contains({kind, expected->index}) && setting_for({kind, expected->index})) {
      members.emplace(Key{kind, expected->index}, std::make_unique<Member>(expected->facts, true));
    }
    for (const auto& [key, member] : members) {
      if (!concerned(key) || (!amount && member->reserved() != 0_B)) continue;
      impose(*member, setting_for(key));
      changed.push_back(key);
    }
  } catch (const Error&) {
    settings = before;
    for (const Key& key : changed) attempt([&] { impose(*members[key], setting_for(key)); });
    throw;
  }
}

void withdraw_budgets(DeviceKind kind) {
  const std::scoped_lock lock{budgets_mutex};
  std::erase_if(budgets->settings, [kind](const auto& entry) { return entry.first.first == kind; });
  for (const auto& [key, member] : budgets->members) {
    if (key.first == kind) impose(*member, {});
  }
}

Member& member_of(Device device) {
  const std::scoped_lock lock{budgets_mutex};
  return *budgets->members.at({device.kind, device.index});
}

Bytes available(Device device) {
  Heap& heap = open_heap(device);
  const Stats stats = heap.stats();
  const Bytes under_limit = excess(heap.limit().value_or(unlimited), Bytes{stats.held_bytes.all.current});
  const Bytes room = std::min({member_of(device).room(), heap.driver().memory().free, under_limit});
  const Bytes reach = room + stats.idle_bytes;
  return excess(reach - reach % heap.driver().capabilities().large_page, rounding_allowance);
}

}  // namespace pagewell::ledger
