// A file with no name, which therefore cannot outlive the process, written past the page cache.
#pragma once

#include <cstdint>
#include <string>

#include "base/units.h"

namespace pagewell {

/// Offsets, sizes and addresses are multiples of 4 KiB. Reads and writes may come from several threads at once.
class BackupFile {
 public:
  /// Unless it is `inheritable`, a forked child never reads it.
  BackupFile(std::string folder, bool inheritable);
  BackupFile(const BackupFile&) = delete;
  BackupFile& operator=(const BackupFile&) = delete;
  ~BackupFile();

  /// Takes the disk space now, so that a full disk is met before anything is copied.
  void allocate(Bytes offset, Bytes size);
  void deallocate(Bytes offset, Bytes size) noexcept;
  void write(Bytes offset, Range memory);
  void read(Bytes offset, Range memory);

  /// After a fork, two processes rely on what is in it, and neither may change it.
  [[nodiscard]] bool shared_by_fork() const;
  /// Comes just before a fork, once no file can be made until after it.
  static void note_fork();

 private:
  [[noreturn]] void fail(const char* action) const;
  void leave_cache(Bytes offset, Bytes size) const;

  std::string folder_;
  bool inheritable_;
  std::uint64_t forks_at_birth_;
  int descriptor_;
  bool direct_;
};

}  // namespace pagewell
