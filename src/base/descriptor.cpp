#include "base/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>
#include "base/fork.h"

namespace pagewell {
namespace {

std::mutex mutex;
std::set<int>* open_numbers = nullptr;  // Never destroyed: descriptors close until the very end.

void close_inherited() {
  for (const int number : *open_numbers) close(number);
  open_numbers->clear();
  mutex.unlock();
}

// This lock is taken under all others.
[[gnu::constructor(process_first)]] void guard_against_fork() {
  open_numbers = new std::set<int>;
  pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, close_inherited);
}

}  // namespace

Descriptor::Descriptor(int number) : Descriptor{[number] { return number; }} {}

Descriptor::Descriptor(const std::function<int()>& open) : birth_{fork_count()} {
  const std::scoped_lock lock{mutex};
  number_ = open();
  if (number_ >= 0) open_numbers->insert(number_);
}

Descriptor::~Descriptor() {
  if (!*this) return;
  const std::scoped_lock lock{mutex};
  open_numbers->erase(number_);
  close(number_);
}

int Descriptor::number() const { return birth_ == fork_count() ? number_ : -1; }

}  // namespace pagewell
