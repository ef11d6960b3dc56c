// The stand-in's devices and contexts, and what tests ask of it.
#include <algorithm>
#include <cstring>
#include <utility>

#include "acl_machine.h"

namespace pagewell::testing {
namespace acl {
namespace {

thread_local std::string last_message;

void require_device(int device) { require(device >= 0 && device < device_count, "no such device", invalid_device); }

}  // namespace

bool Machine::capturing(int device) const {
  return std::ranges::any_of(streams,
                             [&](const auto& one) { return one.second->device == device && one.second->graph; });
}

void require_no_strict_capture() {
  require(capture_mode == relaxed_capture || !machine.capturing(current_device), "during a capture");
}

int call(const char* name, const std::function<void()>& body, Needs needs) {
  const std::scoped_lock lock{machine.mutex};
  try {
    require(needs == Needs::nothing || machine.initialised, "before aclInit", uninitialised);
    require(needs != Needs::context || current_device >= 0, "the thread has no context", no_context);
    if (const auto due = machine.failures.find(name); due != machine.failures.end()) {
      if (due->second.skip-- <= 0 && due->second.count-- > 0) throw Refusal{due->second.code};
    }
    body();
    return 0;
  } catch (const Refusal& refusal) {
    last_message = concat(name, ": ", refusal.violation != nullptr ? refusal.violation : "refused");
    if (refusal.violation != nullptr) machine.violations += last_message + '\n';
    return refusal.code;
  } catch (const Error& error) {  // The witness's.
    last_message = error.what();
    return error.code() == Code::out_of_memory ? no_memory : internal_error;
  }
}

extern "C" {

int aclInit(const char* /*configuration*/) {
  return call(
      __func__, [] { require(!std::exchange(machine.initialised, true), nullptr, repeated_init); }, Needs::nothing);
}

int aclFinalize() {
  return call(__func__, [] { machine.initialised = false; }, Needs::init);
}

const char* aclGetRecentErrMsg() { return last_message.empty() ? nullptr : last_message.c_str(); }

int aclrtGetDeviceCount(std::uint32_t* count) {
  return call(__func__, [&] { *count = device_count; }, Needs::init);
}

int aclrtSetDevice(std::int32_t device) {
  const auto body = [&] {
    require_device(device);
    if (machine.open_devices.insert(device).second) {
      (machine.streams[context_of(device)] = std::make_shared<Queue>())->device = device;
    }
    current_device = device;
  };
  return call(__func__, body, Needs::init);
}

int aclrtGetCurrentContext(void** context) {
  const auto body = [&] {
    require(current_device >= 0, nullptr, no_context);
    *context = context_of(current_device);
  };
  return call(__func__, body, Needs::init);
}

int aclrtSetCurrentContext(void* context) {
  const auto body = [&] {
    const auto found = std::ranges::find(machine.open_devices, context, context_of);
    require(found != machine.open_devices.end(), "no such context", no_context);
    current_device = *found;
  };
  return call(__func__, body, Needs::init);
}

int aclrtDeviceGetUuid(std::int32_t device, void* uuid) {
  return call(__func__, [&] {
    require_device(device);
    std::memset(uuid, 0x0a + device, 16);
  });
}

int aclrtGetPhyDevIdByUserDevId(std::int32_t device, std::int32_t* physical) {
  return call(__func__, [&] {
    require_device(device);
    *physical = 4 + device;
  });
}

int aclrtDeviceEnablePeerAccess(std::int32_t peer, std::uint32_t flags) {
  return call(__func__, [&] {
    require_device(peer);
    require(peer != current_device && flags == 0, "the device itself, or flags");
    if (Driver* const witness = machine.witness_of(peer)) {
      std::vector<Range> mapped;
      for (const auto& [start, page] : machine.mappings) {
        if (machine.pages.at(page).device == peer) mapped.push_back({start, machine.pages.at(page).size});
      }
      witness->grant(current_device, mapped);
    }
  });
}

const char* acl_stand_in_violations() {
  const std::scoped_lock lock{machine.mutex};
  static std::string text;
  text = std::exchange(machine.violations, {});
  return text.c_str();
}

void acl_stand_in_fail(const char* name, int skip, int count, int code) {
  const std::scoped_lock lock{machine.mutex};
  machine.failures[name] = {.skip = skip, .count = count, .code = code};
}

std::size_t acl_stand_in_resources() {
  const std::scoped_lock lock{machine.mutex};
  return machine.pages.size() + machine.reservations.size() + machine.events.size();
}

}  // extern "C"
}  // namespace acl

void set_acl_witness(Driver* witness) {
  using acl::machine;
  const std::scoped_lock lock{machine.mutex};
  if (Driver* const old = std::exchange(machine.witness, witness)) {
    // What a failed test left behind means nothing to the next.
    machine.pages.clear();
    machine.reservations.clear();
    machine.mappings.clear();
    machine.events.clear();
    attempt([&] { old->destroy_event(machine.whole_device); });
  }
  if (witness != nullptr) machine.whole_device = witness->create_event();
}

}  // namespace pagewell::testing
