// The C++ half of the stand-in for torch_npu: the functions that libtorch_npu.so exports, and calls of an allocator's
// hooks with the types that the real one passes.
#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

extern "C" int aclrtSynchronizeDevice();

namespace {

/// The Python half keeps the streams and the queues.
struct Host {
  std::int64_t (*current_stream)(int device);
  void* (*handle_of)(int device, std::int64_t id);
  bool (*empty_queue)(bool every_device);  // False if a launch has failed.
} host;

void empty_queue(bool every_device) {
  if (!host.empty_queue(every_device)) throw std::runtime_error{"a launch has failed"};
}

template <class Result, class... Arguments>
Result invoke(void* hook, const Arguments&... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(hook)(arguments...);
}

/// Null, or the message of what `step` threw.
const char* guarded(const std::function<void()>& step) {
  thread_local std::string message;
  try {
    step();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

namespace c10_npu {

struct NPUStream {
  ~NPUStream() {}  // NOLINT(modernize-use-equals-default)
  void* stream(bool need_empty) const;

  std::int8_t device_type;
  std::int8_t device;
  std::int64_t id;
};

/// It empties the queue of the thread's current device, whichever the stream's is.
void* NPUStream::stream(bool need_empty) const {
  if (need_empty) empty_queue(false);
  return host.handle_of(device, id);
}

NPUStream getCurrentNPUStream(std::int8_t device) { return {20, device, host.current_stream(device)}; }

bool npuSynchronizeDevice(bool /*check_error*/) {
  empty_queue(true);
  return aclrtSynchronizeDevice() == 0;
}

}  // namespace c10_npu

using Pool = std::pair<unsigned long long, unsigned long long>;
using Words = std::array<std::int64_t, 160>;  // Longer than any layout of the statistics.

extern "C" {

void set_host(const Host* callbacks) { host = *callbacks; }

const char* call_allocate(void* hook, std::size_t size, int device, void* stream, void** pointer) {
  return guarded([&] { *pointer = invoke<void*>(hook, size, device, stream); });
}

const char* call_free(void* hook, void* pointer, std::size_t size, int device, void* stream, bool on_own_thread) {
  const auto free = [&] { invoke<void>(hook, pointer, size, device, stream); };
  return guarded([&] { on_own_thread ? std::thread{free}.join() : free(); });
}

const char* call_record_stream(void* hook, void* pointer, int device, std::int64_t id) {
  return guarded([&] { invoke<void>(hook, pointer, c10_npu::NPUStream{20, static_cast<std::int8_t>(device), id}); });
}

const char* call_base(void* hook, void* pointer, std::size_t* size) {
  return guarded([&] { invoke<void*>(hook, pointer, size); });
}

/// A struct this large is built where the caller says, so the words past it show how much was written.
const char* call_stats(void* hook, int device, Words* words) {
  return guarded([&] { new (words) Words(invoke<Words>(hook, device)); });
}

const char* call_with_int(void* hook, int number) {
  return guarded([&] { invoke<void>(hook, number); });
}

const char* call_fraction(void* hook, double fraction, int device) {
  return guarded([&] { invoke<void>(hook, fraction, device); });
}

const char* call_begin_pool(void* hook, int device, unsigned long long pool, void* capturing) {
  const std::function<bool(void*)> filter = [capturing](void* stream) { return stream == capturing; };
  return guarded([&] { invoke<void>(hook, device, Pool{pool, 0}, filter); });
}

const char* call_with_pool(void* hook, int device, unsigned long long pool) {
  return guarded([&] { invoke<void>(hook, device, Pool{pool, 0}); });
}
}
