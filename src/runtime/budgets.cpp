#include "runtime/budgets.h"

#include <cstdlib>

#include "base/environment.h"
#include "base/host_memory.h"
#include "runtime/paging.h"
#include "runtime/runtime.h"

namespace pagewell {

using ledger::Member;
using ledger::process_identity;

/// `pagewell run` sets PAGEWELL_RUN_BUDGET to "GROUP BUDGET", so that its processes share one budget. One that was
/// given another PAGEWELL_BUDGET has its own.
std::optional<Budgets::Setting> Budgets::setting_in_environment() {
  const std::string text = environment_variable("PAGEWELL_BUDGET");
  if (text.empty()) return {};
  const std::string shared = environment_variable("PAGEWELL_RUN_BUDGET");
  const std::uint64_t group = std::strtoull(shared.c_str(), nullptr, 10);
  return Setting{parse_amount(text), shared == concat(group, " ", text) ? group : process_identity()};
}

std::optional<Budgets::Setting> Budgets::setting_for(Key device) const {
  for (const Key& key : {device, Key{device.first, whole_kind}}) {
    if (const auto found = settings_.find(key); found != settings_.end()) return found->second;
  }
  return setting_in_environment();
}

void Budgets::impose(Member& member, const std::optional<Setting>& setting) {
  if (setting && takes_turns() && !member.device().overcommits) {
    member.cap(setting->amount.of(member.device().total), setting->group);
  } else if (setting) {
    member.reserve(setting->amount.of(member.device().total), setting->group);
  } else if (member.reserved() != 0_B) {
    member.reserve(0_B, 0);
  }
}

Member& Budgets::admit(Device device, Driver& driver) {
  const Key key{device.kind, device.index};
  const ledger::DeviceFacts facts{
      .uuid = driver.uuid(), .total = driver.memory().total, .overcommits = driver.capabilities().overcommits};
  const MutexLock lock{mutex_};
  const std::optional<Setting> setting = setting_for(key);
  // CUDA may number the devices otherwise than was expected.
  if (members_.contains(key) && members_[key]->device().uuid != facts.uuid) members_.erase(key);
  if (!members_.contains(key)) members_.emplace(key, std::make_unique<Member>(facts, setting.has_value()));
  Member& member = *members_[key];
  if (member.reserved() == 0_B) impose(member, setting);
  return member;
}

void Budgets::restore(Key device) noexcept {
  try {
    impose(*members_.at(device), setting_for(device));
  } catch (const Error&) {
    return;  // A neighbour has taken the room meanwhile. The caller reports the first failure, which is the cause.
  }
}

void Budgets::set(DeviceKind kind, std::optional<int> index, std::optional<Amount> amount,
                  const std::optional<ledger::Expected>& expected) {
  const MutexLock lock{mutex_};
  const auto concerned = [&](const Key& key) { return key.first == kind && index.value_or(key.second) == key.second; };
  const auto before = settings_;
  if (amount) {
    Setting setting{*amount, process_identity()};
    attempt([&] {  // Repeating the command's budget does not ask for a second one.
      if (const auto given = setting_in_environment(); given && given->amount == *amount) setting = *given;
    });
    std::erase_if(settings_, [&](const auto& entry) { return concerned(entry.first); });
    settings_[{kind, index.value_or(whole_kind)}] = setting;
  }
  std::vector<Key> changed;
  try {
    if (expected && !members_.contains({kind, expected->index}) && setting_for({kind, expected->index})) {
      members_.emplace(Key{kind, expected->index}, std::make_unique<Member>(expected->facts, true));
    }
    for (const auto& [key, member] : members_) {
      if (!concerned(key) || (!amount && member->reserved() != 0_B)) continue;
      impose(*member, setting_for(key));
      changed.push_back(key);
    }
  } catch (const Error&) {
    settings_ = before;
    for (const Key& key : changed) restore(key);
    throw;
  }
}

void Budgets::withdraw(DeviceKind kind) {
  const MutexLock lock{mutex_};
  std::erase_if(settings_, [kind](const auto& entry) { return entry.first.first == kind; });
  for (const auto& [key, member] : members_) {
    if (key.first == kind) impose(*member, {});
  }
}

Member& Budgets::member_of(Device device) {
  const MutexLock lock{mutex_};
  return *members_.at({device.kind, device.index});
}

std::optional<Amount> Budgets::amount_for(Device device) {
  const MutexLock lock{mutex_};
  const std::optional<Setting> setting = setting_for({device.kind, device.index});
  return setting ? std::optional{setting->amount} : std::nullopt;
}

namespace ledger {

DeviceFacts host_facts() { return {.uuid = host_uuid(), .total = host_memory().total, .overcommits = true}; }

void set_budget(DeviceKind kind, std::optional<int> index, std::optional<Amount> amount,
                const std::optional<Expected>& expected) {
  runtime().budgets().set(kind, index, amount, expected);
}

void withdraw_budgets(DeviceKind kind) { runtime().budgets().withdraw(kind); }

Member& member_of(Device device) { return runtime().budgets().member_of(device); }

Bytes available(Device device) {
  // A cache is a block or two for each layer, and each is padded and aligned.
  constexpr Bytes rounding_allowance = 1_MiB;
  Heap& heap = open_heap(device);
  const Stats stats = heap.stats();
  const Bytes under_limit = excess(heap.limit().value_or(unlimited), Bytes{stats.held_bytes.all.current});
  const Bytes room = std::min({member_of(device).room(), heap.driver().memory().free, under_limit});
  const Bytes reach = room + stats.idle_bytes;
  return excess(reach - reach % heap.driver().capabilities().large_page, rounding_allowance);
}

DeviceMemory within_budget(Device device, DeviceMemory whole) {
  const std::optional<Amount> amount = runtime().budgets().amount_for(device);
  if (!amount) return whole;
  const Bytes budget = std::min(amount->of(whole.total), whole.total);
  const Bytes room = find_heap(device) != nullptr ? member_of(device).room() : budget;
  return {.free = std::min({whole.free, room, budget}), .total = budget};
}

}  // namespace ledger
}  // namespace pagewell
