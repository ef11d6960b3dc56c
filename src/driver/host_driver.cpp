// Private anonymous memory, so that a forked child gets tensors copy-on-write. Such memory cannot exist without an
// address: a page is only a number, and the kernel supplies memory when a mapping is first written.
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "driver/drivers.h"
#include "driver/synchronous_driver.h"

namespace pagewell {
namespace {

constexpr Bytes page_size = 2_MiB;  // One transparent huge page.
constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

[[noreturn]] void fail(const char* action, Bytes size) {
  const int number = errno;
  throw Error{number == ENOMEM ? Code::out_of_memory : Code::driver,
              "the system refused to ",
              action,
              " ",
              size,
              " (",
              std::generic_category().message(number),
              ")"};
}

class HostDriver final : public SynchronousDriver {
 public:
  [[nodiscard]] std::string name() const override { return "cpu"; }

  [[nodiscard]] Capabilities capabilities() const override {
    return {.alignment = 64_B,
            .small_page = page_size,
            .large_page = page_size,
            .largest_reservation = 16384_GiB,
            .aliasing = false,
            .asynchronous = false,
            .overcommits = true};
  }

  DeviceMemory memory() override {
    struct sysinfo info{};
    if (sysinfo(&info) != 0) fail("report memory", 0_B);
    const Bytes unit{info.mem_unit};
    return {.free = unit * (info.freeram + info.freeswap), .total = unit * (info.totalram + info.totalswap)};
  }

  Address reserve(Bytes size) override {
    void* const padded = mmap(nullptr, raw(size + page_size), PROT_NONE, anonymous, -1, 0);
    if (padded == MAP_FAILED) fail("reserve addresses for", size);
    const Address start{raw(round_up(Bytes{raw(to_address(padded))}, page_size))};
    const Bytes lead = start - to_address(padded);
    if (lead != 0_B) munmap(padded, raw(lead));
    munmap(to_pointer(start + size), raw(page_size - lead));
    return start;
  }

  void unreserve(Range reservation) override {
    if (munmap(to_pointer(reservation.start), raw(reservation.size)) != 0) fail("unreserve", reservation.size);
  }

  PageHandle create(Bytes /*size*/) override { return PageHandle{++pages_created_}; }
  void release(PageHandle /*page*/) override {}

  void map(Address start, Bytes size_of_page, std::span<const PageHandle> pages) override {
    const Bytes size = size_of_page * pages.size();
    if (mprotect(to_pointer(start), raw(size), PROT_READ | PROT_WRITE) != 0) fail("map", size);
    madvise(to_pointer(start), raw(size), MADV_HUGEPAGE);  // Only a hint: 512 times fewer faults.
  }

  void unmap(Range range) override {
    if (mmap(to_pointer(range.start), raw(range.size), PROT_NONE, anonymous | MAP_FIXED, -1, 0) == MAP_FAILED) {
      fail("unmap", range.size);
    }
  }

 private:
  std::atomic<std::uint64_t> pages_created_{0};
};

}  // namespace

std::unique_ptr<Driver> open_host_driver() { return std::make_unique<HostDriver>(); }

}  // namespace pagewell
