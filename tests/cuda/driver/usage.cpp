// A process's share is the length of its lock on the machine's file, so it ends with the process, however that ends.
#include "usage.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "call.h"
#include "devices.h"

namespace cuda_double {
namespace {

constexpr off_t room_for_a_process = off_t{1} << 32U;
constexpr off_t room_for_a_device = room_for_a_process << 23U;

std::array<std::size_t, device_count> own_bytes{};

int machine() {
  static const char* const path = std::getenv("DOUBLE_MACHINE");
  static const int file = path != nullptr ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666) : -1;
  return file;
}

struct flock range_of(short type, off_t start, off_t end) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start, .l_pid = 0};
}

std::size_t locked_by_others(off_t start, off_t end) {
  struct flock found = range_of(F_WRLCK, start, end);
  if (start >= end || fcntl(machine(), F_GETLK, &found) != 0 || found.l_type == F_UNLCK) return 0;
  return static_cast<std::size_t>(found.l_len) + locked_by_others(start, found.l_start) +
         locked_by_others(found.l_start + found.l_len, end);
}

std::size_t used_bytes(CUdevice device) {
  const off_t start = room_for_a_device * physical_gpu(device);
  return own_bytes.at(device) + (machine() >= 0 ? locked_by_others(start, start + room_for_a_device) : 0);
}

void set_own(CUdevice device, std::size_t size) {
  own_bytes.at(device) = size;
  if (machine() < 0) return;
  const off_t start = room_for_a_device * physical_gpu(device) + room_for_a_process * getpid();
  struct flock kept = range_of(F_WRLCK, start, start + static_cast<off_t>(size));
  struct flock rest = range_of(F_UNLCK, start + static_cast<off_t>(size), start + room_for_a_process);
  if (size != 0) fcntl(machine(), F_SETLK, &kept);
  fcntl(machine(), F_SETLK, &rest);
}

}  // namespace

std::size_t total_bytes() {
  static const char* const mib = std::getenv("DOUBLE_MEMORY_MIB");
  return (mib != nullptr ? std::stoul(mib) : 1024) << 20U;
}

std::size_t free_bytes(CUdevice device) { return total_bytes() - std::min(total_bytes(), used_bytes(device)); }

/// It takes first and checks afterwards, so that two processes cannot both get the last bytes.
void charge(CUdevice device, std::size_t size) {
  require(size <= free_bytes(device), CUDA_ERROR_OUT_OF_MEMORY);
  set_own(device, own_bytes.at(device) + size);
  if (used_bytes(device) <= total_bytes()) return;
  refund(device, size);
  require(false, CUDA_ERROR_OUT_OF_MEMORY);
}

void refund(CUdevice device, std::size_t size) { set_own(device, own_bytes.at(device) - size); }

std::size_t context_bytes() { return machine() >= 0 ? std::size_t{8} << 20U : 0; }

}  // namespace cuda_double
