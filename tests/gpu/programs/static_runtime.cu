// It keeps GIB gibibytes from each of three kinds of allocation in turn, and prints the total memory and a sum.
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr std::size_t words = 1U << 26U;

__global__ void fill(unsigned* array, unsigned seed) { array[blockIdx.x * blockDim.x + threadIdx.x] = seed + blockIdx.x; }
__global__ void add_up(const unsigned* array, unsigned* sum) {
  if (threadIdx.x == 0) atomicAdd(sum, array[blockIdx.x * blockDim.x + blockIdx.x % blockDim.x]);
}

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorName(result));
  std::exit(1);
}

int main(int, char** arguments) {
  unsigned* sum = nullptr;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaMalloc(&sum, sizeof *sum));
  check(cudaMemset(sum, 0, sizeof *sum));
  std::vector<unsigned*> arrays(4 * std::atoi(arguments[1]));
  for (unsigned number = 0; number < arrays.size(); ++number) {
    std::size_t pitch = 0;
    if (number % 3 == 0) check(cudaMalloc(&arrays[number], words * 4));
    if (number % 3 == 1) check(cudaMallocAsync(&arrays[number], words * 4, stream));
    if (number % 3 == 2) check(cudaMallocPitch(&arrays[number], &pitch, 4096, words / 1024));
    fill<<<words / 256, 256, 0, stream>>>(arrays[number], number);
  }
  for (unsigned number = 0; number < arrays.size(); ++number) {
    add_up<<<words / 256, 256, 0, stream>>>(arrays[number], sum);
    check(number % 3 == 1 ? cudaFreeAsync(arrays[number], stream) : cudaFree(arrays[number]));
  }
  unsigned result = 0;
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost));
  check(cudaMemGetInfo(&free, &total));
  std::printf("total %zu\nresult %u\n", total, result);
}
