#pragma once

#include <utility>

namespace pagewell {

/// Runs a step when the scope ends, however it ends. The step must not throw.
template <class Step>
class Finally {
 public:
  explicit Finally(Step step) : step_{std::move(step)} {}
  Finally(const Finally&) = delete;
  Finally& operator=(const Finally&) = delete;
  ~Finally() { step_(); }

 private:
  Step step_;
};

}  // namespace pagewell
