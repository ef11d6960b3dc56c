find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "Google Benchmark is missing, so heap_benchmark is left out")
  return()
endif()

add_executable(heap_benchmark heap_benchmark.cpp)
target_link_libraries(heap_benchmark PRIVATE pagewell benchmark::benchmark_main)
