find_package(benchmark REQUIRED)
add_executable(heap_benchmark heap_benchmark.cpp)
target_link_libraries(heap_benchmark PRIVATE pagewell benchmark::benchmark_main)
