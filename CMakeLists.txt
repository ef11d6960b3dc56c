cmake_minimum_required(VERSION 3.25)
project(pagewell VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_path(PAGEWELL_CUDA_INCLUDE cuda.h PATHS /usr/local/cuda/include REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS src/base/*.cpp src/driver/*.cpp src/heap/*.cpp src/replay/*.cpp src/capi/*.cpp)
add_library(pagewell SHARED ${core_sources})
target_include_directories(pagewell PUBLIC include src)
target_include_directories(pagewell SYSTEM PRIVATE ${PAGEWELL_CUDA_INCLUDE})
target_compile_options(pagewell PRIVATE -Wall -Wextra -Wconversion -fno-semantic-interposition)
target_link_libraries(pagewell PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
