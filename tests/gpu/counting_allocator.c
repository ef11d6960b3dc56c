// A MemPool's allocator that counts its calls. It needs no CUDA headers, only libcuda loaded globally.
#include <stddef.h>

int cuMemAlloc_v2(void** address, size_t size);
int cuMemFree_v2(void* address);

long allocations;
long outstanding_bytes;
long refusing;

void* counting_allocate(size_t size, int device, void* stream) {
  (void)device, (void)stream;
  void* address = NULL;
  if (refusing || cuMemAlloc_v2(&address, size) != 0) return NULL;
  allocations += 1;
  outstanding_bytes += (long)size;
  return address;
}

void counting_free(void* address, size_t size, int device, void* stream) {
  (void)device, (void)stream;
  if (cuMemFree_v2(address) == 0) outstanding_bytes -= (long)size;
}
