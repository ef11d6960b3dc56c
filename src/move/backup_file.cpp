#include "move/backup_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/file_size_limit.h"
#include "base/text.h"

namespace pagewell {
namespace {

std::atomic<std::uint64_t> forks{0};

off_t position(Bytes offset) { return static_cast<off_t>(raw(offset)); }

int open_nameless(const std::string& folder) {
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return descriptor;
  // Network file systems lack O_TMPFILE. There the file has a name for a moment, while it is empty.
  std::string path = folder + "/pagewell-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

void warn_if_in_memory(int descriptor, const std::string& folder) {
  static std::atomic<bool> warned{false};
  struct statfs system{};
  if (fstatfs(descriptor, &system) != 0 || system.f_type != TMPFS_MAGIC || warned.exchange(true)) return;
  (void)std::fprintf(stderr,
                     "pagewell: %s is in memory, so backups there save none. Set PAGEWELL_BACKUP_DIR to a disk.\n",
                     in_quotes(folder).c_str());
}

}  // namespace

BackupFile::BackupFile(std::string folder, bool inheritable)
    : folder_{std::move(folder)},
      inheritable_{inheritable},
      forks_at_birth_{forks},
      descriptor_{open_nameless(folder_)} {
  if (descriptor_ < 0) fail("create");
  direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  warn_if_in_memory(descriptor_, folder_);
}

BackupFile::~BackupFile() { close(descriptor_); }

void BackupFile::note_fork() { ++forks; }

bool BackupFile::shared_by_fork() const { return inheritable_ && forks != forks_at_birth_; }

void BackupFile::fail(const char* action) const {
  const std::string reason = std::generic_category().message(errno);
  throw Error{Code::storage, "it could not ", action, " a backup file in ", in_quotes(folder_), " (", reason, ")"};
}

void BackupFile::allocate(Bytes offset, Bytes size) {
  if (!within_file_size_limit(offset + size)) fail("make room for");
  while (fallocate(descriptor_, 0, position(offset), position(size)) != 0 && errno != EOPNOTSUPP) {
    if (errno != EINTR) fail("make room for");
  }
}

void BackupFile::deallocate(Bytes offset, Bytes size) noexcept {
  if (shared_by_fork()) return;
  (void)fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, position(offset), position(size));
}

void BackupFile::write(Bytes offset, Range memory) {
  for (Bytes done{}; done < memory.size;) {
    const ssize_t count =
        pwrite(descriptor_, to_pointer(memory.start + done), raw(memory.size - done), position(offset + done));
    if (count < 0 && errno != EINTR) fail("write");
    done += Bytes{static_cast<std::uint64_t>(std::max<ssize_t>(count, 0))};
  }
  if (!direct_ && fdatasync(descriptor_) != 0) fail("write");
  leave_cache(offset, memory.size);
}

void BackupFile::read(Bytes offset, Range memory) {
  for (Bytes done{}; done < memory.size;) {
    const ssize_t count =
        pread(descriptor_, to_pointer(memory.start + done), raw(memory.size - done), position(offset + done));
    if (count == 0)
      throw Error{Code::damaged, "its backup file in ", in_quotes(folder_), " is damaged: it was cut short"};
    if (count < 0 && errno != EINTR) fail("read");
    done += Bytes{static_cast<std::uint64_t>(std::max<ssize_t>(count, 0))};
  }
  leave_cache(offset, memory.size);
}

void BackupFile::leave_cache(Bytes offset, Bytes size) const {
  if (!direct_) posix_fadvise(descriptor_, position(offset), position(size), POSIX_FADV_DONTNEED);
}

}  // namespace pagewell
