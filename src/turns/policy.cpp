#include "turns/policy.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace pagewell::turns {
namespace {

using namespace std::chrono_literals;

/// An occasional request takes the device from a process that has only just finished its own.
constexpr auto short_rest = 20ms;

/// The processes of one command, on one device.
struct Party {
  std::uint64_t id = 0;
  std::vector<Order> members{};  // Each with all that it has on the device.
  Bytes movable{};
  Bytes wanted{};
  std::optional<Time> place{};
  bool occasional = false;
  bool stopped = true;
  bool stuck = false;
  bool fresh = true;
  Time last_active{};
  Time idle_at{};
  Time slice_end{};
  Time short_slice_end{};

  void add(const Neighbour& member, DeviceKey device, Time waiting_since, Time now) {
    const Standing& one = member.standing;
    const Holding holding = one.on(device);
    id = one.command;
    members.push_back({one.process, device, holding.movable});
    movable += holding.movable;
    stuck = stuck || member.liveness == Liveness::silent || one.refuses_until > now;
    if (member.liveness == Liveness::silent) return;
    stopped = stopped && one.phase == Phase::stopped;
    fresh = fresh && (one.phase != Phase::running || one.written >= waiting_since);
    last_active = std::max(last_active, one.last_active);
    idle_at = std::max(idle_at, one.last_active + one.idle_after);
    slice_end = std::max(slice_end, one.slice_end);
    short_slice_end = std::max(short_slice_end, one.short_slice_end);
    if (one.waits == 0) return;
    wanted += holding.wanted;
    if (place && *place <= one.place) return;
    place = one.place;
    occasional = one.occasional != 0;
  }

  [[nodiscard]] bool is_before(const Party& other) const {
    return place && (!other.place || std::pair{*place, id} < std::pair{*other.place, other.id});
  }

  [[nodiscard]] bool gives_way_to(const Party& waiter, Time now) const {
    if (is_before(waiter) || !fresh) return false;
    if (waiter.occasional && (now >= short_slice_end || now >= last_active + short_rest)) return true;
    return stopped || now >= slice_end || now >= idle_at;
  }
};

}  // namespace

Outlook outlook_for(const Standing& mine, std::span<const Neighbour> others, DeviceKey device, Time waiting_since,
                    Time now) {
  Outlook outlook;
  std::map<std::uint64_t, Party> commands;
  Party& ours = commands[mine.command];
  ours.add({mine}, device, waiting_since, now);
  for (const Neighbour& other : others) {
    if (other.liveness == Liveness::leaving) {
      outlook.leaving += other.standing.on(device).movable;
    } else {
      commands[other.standing.command].add(other, device, waiting_since, now);
    }
  }
  outlook.ours = ours.wanted;

  std::vector<Party*> sources;
  for (auto& [id, command] : commands) {
    if (id == mine.command) continue;
    if (command.is_before(ours)) outlook.ahead += command.wanted;
    outlook.fresh = outlook.fresh && command.fresh;
    outlook.any_running = outlook.any_running || !command.stopped;
    if (command.stuck) {
      outlook.stuck += command.movable;
    } else if (command.gives_way_to(ours, now)) {
      outlook.now += command.movable;
      sources.push_back(&command);
    } else {
      outlook.later += command.movable;
    }
  }
  // One that has stopped already comes before any that would have to, so that a choice stands once it is made.
  std::ranges::sort(sources, {}, [](const Party* one) { return std::tuple{!one->stopped, one->last_active, one->id}; });
  for (const Party* command : sources) {
    std::ranges::copy_if(command->members, std::back_inserter(outlook.sources),
                         [](const Order& member) { return member.level != 0_B; });
  }
  return outlook;
}

std::vector<Order> Outlook::orders(Bytes amount) const {
  std::vector<Order> given;
  for (Order source : sources) {
    if (amount == 0_B) break;
    const Bytes taken = std::min(amount, source.level);
    source.level -= taken;
    amount -= taken;
    given.push_back(source);
  }
  return given;
}

namespace {

template <class Visit>
void for_each_order(const Standing& mine, std::span<const Neighbour> others, const Visit& visit) {
  for (const auto& [other, liveness] : others) {
    if (liveness != Liveness::responsive || other.command == mine.command) continue;
    for (const Order& order : other.orders) {
      if (order.process != 0) visit(order);
    }
  }
}

}  // namespace

Kin kin_of(const Standing& mine, std::span<const Neighbour> others, Time now) {
  Kin kin;
  std::vector<std::uint64_t> members{mine.process};
  for (const auto& [one, liveness] : others) {
    if (one.command != mine.command || liveness != Liveness::responsive) continue;
    members.push_back(one.process);
    kin.any_refusing = kin.any_refusing || one.refuses_until > now;
    kin.all_drained = kin.all_drained && one.phase >= Phase::drained;
    if (one.phase == Phase::draining)
      kin.at_work_since = std::min(one.stepped, kin.at_work_since.value_or(one.stepped));
    if (one.alone != 0) continue;
    kin.any_stopping = kin.any_stopping || one.phase == Phase::draining || one.phase == Phase::drained;
    kin.any_stopped = kin.any_stopped || one.phase == Phase::stopped;
    kin.any_out = kin.any_out || std::ranges::any_of(one.holdings, [](const Holding& its) { return its.out != 0_B; });
    if (one.waits != 0 && (kin.first_waiting == nullptr || one.place < kin.first_waiting->place)) {
      kin.first_waiting = &one;
    }
  }
  for_each_order(mine, others, [&](const Order& order) {
    kin.ordered = kin.ordered || std::ranges::count(members, order.process) != 0;
  });
  return kin;
}

std::optional<Bytes> ordered_level(const Standing& mine, std::span<const Neighbour> others, DeviceKey device) {
  std::optional<Bytes> level;
  for_each_order(mine, others, [&](const Order& order) {
    if (order.process == mine.process && order.device == device)
      level = std::min(level.value_or(order.level), order.level);
  });
  return level;
}

}  // namespace pagewell::turns
