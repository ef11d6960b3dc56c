// The stand-in's virtual memory, and the copies that wait for no stream.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "acl_machine.h"

namespace pagewell::testing::acl {
namespace {

struct Properties {
  int handle_type, allocation_type, memory;
  std::uint32_t device;
  int location_type;
  std::uint64_t reserved;
};

constexpr Address first_address{1ULL << 60U};  // The host faults on these.

Bytes granularity(int device) {
  const Driver* const witness = machine.witness_of(device);
  return witness != nullptr ? witness->capabilities().small_page : 2_MiB;
}

int device_of(const Properties* asked) {
  require(asked != nullptr, "null properties", invalid_argument);
  require(asked->handle_type == 0 && asked->allocation_type == 0 && asked->reserved == 0, "reserved values");
  require(asked->memory == 4 && asked->location_type == 1, "not a device's 2 MiB pages");
  require(asked->device < device_count, "no such device", invalid_device);
  return static_cast<int>(asked->device);
}

Bytes free_memory(int device) {
  Bytes used{};
  for (const auto& [handle, page] : machine.pages) used += page.device == device ? page.size : 0_B;
  return device_total - used;
}

Page& page_of(void* handle) {
  const auto found = machine.pages.find(handle);
  require(found != machine.pages.end() && !found->second.freed, "no such page");
  return found->second;
}

void discard(void* handle) {
  const Page& page = machine.pages.at(handle);
  if (Driver* const witness = machine.witness_of(page.device)) {
    witness->release(page.witnessed);
  } else {
    munmap(page.bytes, raw(page.size));
  }
  machine.pages.erase(handle);
}

bool overlap(Range a, Range b) { return a.start < b.end() && b.start < a.end(); }

bool any_mapped(Range range) {
  const auto after = machine.mappings.lower_bound(range.end());
  if (after == machine.mappings.begin()) return false;
  const auto& [start, page] = *std::prev(after);
  return overlap(range, {start, machine.pages.at(page).size});
}

Reservation* reservation_around(Range range) {
  const auto after = machine.reservations.upper_bound(range.start);
  if (after == machine.reservations.begin()) return nullptr;
  auto& [start, reservation] = *std::prev(after);
  return range.end() <= start + reservation.size ? &reservation : nullptr;
}

void copy_through(Driver& witness, const std::function<void(Copier&)>& start) {
  start(witness.copier());
  witness.copier().finish();
}

}  // namespace

void for_each_part(Range range, const std::function<void(std::byte*, std::size_t)>& visit) {
  for (Address at = range.start; at < range.end();) {
    require(any_mapped({at, 1_B}), "use of an unmapped address");
    const auto& [start, handle] = *std::prev(machine.mappings.upper_bound(at));
    const Page& page = machine.pages.at(handle);
    const Bytes size = std::min(range.end(), start + page.size) - at;
    visit(page.bytes + raw(at - start), raw(size));
    at = at + size;
  }
}

extern "C" {

int aclrtGetMemInfo(int memory, std::size_t* free, std::size_t* total) {
  return call(__func__, [&] {
    require(memory == 1, "not ACL_HBM_MEM");
    Driver* const witness = machine.witness_of(current_device);
    const DeviceMemory now =
        witness != nullptr ? witness->memory() : DeviceMemory{free_memory(current_device), device_total};
    *free = raw(now.free);
    *total = raw(now.total);
  });
}

int aclrtMemGetAllocationGranularity(const Properties* asked, int option, std::size_t* size) {
  return call(__func__, [&] {
    require(option == 0 || option == 1, "no such option");
    *size = raw(granularity(device_of(asked)));
  });
}

int aclrtReserveMemAddress(void** start, std::size_t size, std::size_t alignment, void* hint, std::uint64_t flags) {
  return call(__func__, [&] {
    require(start != nullptr && size != 0 && flags <= 1, "null, empty or flags", invalid_argument);
    require(alignment == 0 && hint == nullptr, "an alignment or a hint");
    require(Bytes{size} <= 128_GiB, "over 128 GiB");
    // The lowest gap, so that addresses come back. It is aligned to 2 MiB, and seldom to more.
    Address found = first_address + 2_MiB;
    if (Driver* const witness = machine.witness_of(current_device)) {
      found = witness->reserve(Bytes{size});
    } else {
      for (const auto& [taken, other] : machine.reservations) {
        if (overlap({found, Bytes{size}}, {taken, other.size})) found = taken + round_up(other.size, 2_MiB);
      }
    }
    machine.reservations[found].size = Bytes{size};
    *start = to_pointer(found);
  });
}

int aclrtReleaseMemAddress(void* start) {
  return call(__func__, [&] {
    const auto found = machine.reservations.find(to_address(start));
    require(found != machine.reservations.end(), "not the start of a reservation");
    const Range range{found->first, found->second.size};
    require(!any_mapped(range), "still mapped");
    if (Driver* const witness = machine.witness_of(current_device)) witness->unreserve(range);
    machine.reservations.erase(found);
  });
}

int aclrtMallocPhysical(void** handle, std::size_t size, const Properties* asked, std::uint64_t flags) {
  return call(__func__, [&] {
    require(handle != nullptr && size != 0 && flags == 0, "null, empty or flags", invalid_argument);
    require_no_strict_capture();
    Page page{.device = device_of(asked), .size = Bytes{size}};
    require(page.size % granularity(page.device) == 0_B, "not whole granules");
    if (Driver* const witness = machine.witness_of(page.device)) {
      page.witnessed = witness->create(page.size);
    } else {
      require(page.size <= free_memory(page.device), nullptr, no_memory);
      void* const bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      require(bytes != MAP_FAILED, nullptr, no_memory);
      page.bytes = static_cast<std::byte*>(std::memset(bytes, 0xdd, 4096));  // New pages are not zeroes.
    }
    *handle = page.bytes != nullptr ? machine.new_handle() : to_pointer(Address{raw(page.witnessed)});
    machine.pages[*handle] = page;
  });
}

int aclrtFreePhysical(void* handle) {
  return call(__func__, [&] {
    Page& page = page_of(handle);
    page.freed = page.mapped;
    if (!page.mapped) discard(handle);
  });
}

int aclrtMapMem(void* start, std::size_t size, std::size_t offset, void* handle, std::uint64_t flags) {
  return call(__func__, [&] {
    require(start != nullptr && size != 0 && flags == 0, "null, empty or flags", invalid_argument);
    Page& page = page_of(handle);
    const Range range{to_address(start), Bytes{size}};
    require(offset == 0 && range.size == page.size, "not the whole page");
    require(raw(range.start) % raw(granularity(page.device)) == 0, "misaligned");
    Reservation* const reservation = reservation_around(range);
    require(reservation != nullptr, "not inside one reservation");
    require(reservation->device.value_or(page.device) == page.device, "two devices in one reservation");
    require(!any_mapped(range), "the address is mapped");
    require(!page.mapped, "the page is mapped");
    if (Driver* const witness = machine.witness_of(page.device))
      witness->map(range.start, page.size, {&page.witnessed, 1});
    reservation->device = page.device;
    page.mapped = true;
    machine.mappings[range.start] = handle;
  });
}

int aclrtUnmapMem(void* start) {
  return call(__func__, [&] {
    const auto found = machine.mappings.find(to_address(start));
    require(found != machine.mappings.end(), "not the start of a mapping");
    Page& page = machine.pages.at(found->second);
    const Range range{found->first, page.size};
    for (const auto& [handle, queue] : machine.streams) {
      for (const Work& work : queue->work) {
        for (const Range used : work.touches) require(!overlap(used, range), "unfinished work uses it");
      }
    }
    if (Driver* const witness = machine.witness_of(page.device)) witness->unmap(range);
    page.mapped = false;
    if (page.freed) discard(found->second);
    machine.mappings.erase(found);
  });
}

/// The addresses decide the direction.
int aclrtMemcpy(void* to, std::size_t room, const void* from, std::size_t size, int /*kind*/) {
  return call(__func__, [&] {
    require(to != nullptr && from != nullptr && size <= room, "null, or too little room", invalid_argument);
    require_no_strict_capture();
    const Range target{to_address(to), Bytes{size}};
    const Range source{to_address(from), Bytes{size}};
    const bool to_host = reservation_around(source) != nullptr;
    require(to_host != (reservation_around(target) != nullptr), "not between a device and the host");
    if (Driver* const witness = machine.witness_of(current_device)) {
      copy_through(*witness, [&](Copier& copier) {
        to_host ? copier.copy_to_host(target.start, source) : copier.copy_from_host(target, source.start);
      });
      return;
    }
    auto* host = static_cast<std::byte*>(to_pointer(to_host ? target.start : source.start));
    for_each_part(to_host ? source : target, [&](std::byte* bytes, std::size_t part) {
      std::memcpy(to_host ? host : bytes, to_host ? bytes : host, part);
      host += part;
    });
  });
}

int aclrtMemset(void* start, std::size_t room, std::int32_t value, std::size_t size) {
  return call(__func__, [&] {
    require(size <= room, "too little room", invalid_argument);
    require_no_strict_capture();
    const Range range{to_address(start), Bytes{size}};
    if (Driver* const witness = machine.witness_of(current_device)) {
      require(value == 0, "a witness can only zero");
      copy_through(*witness, [&](Copier& copier) { copier.zero(range); });
    } else {
      for_each_part(range, [&](std::byte* bytes, std::size_t part) { std::memset(bytes, value, part); });
    }
  });
}

}  // extern "C"
}  // namespace pagewell::testing::acl
