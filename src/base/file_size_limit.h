#pragma once

#include <sys/resource.h>

#include <cerrno>

#include "base/units.h"

namespace pagewell {

/// Whether a file may be written up to `end`. If not, it sets `errno`: trying would raise a signal that ends the
/// process.
inline bool within_file_size_limit(Bytes end) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || raw(end) <= limit.rlim_cur) return true;
  errno = EFBIG;
  return false;
}

}  // namespace pagewell
