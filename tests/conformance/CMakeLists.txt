add_library(pagewell_conformance_checks STATIC ascend_rig.cpp checks.cpp cuda_rig.cpp host_rig.cpp)
target_include_directories(pagewell_conformance_checks PUBLIC .)
target_compile_options(pagewell_conformance_checks PUBLIC -Wall -Wextra)
target_link_libraries(pagewell_conformance_checks PUBLIC pagewell Threads::Threads ${CMAKE_DL_LIBS})

add_executable(pagewell_conformance main.cpp)
target_link_libraries(pagewell_conformance PRIVATE pagewell_conformance_checks)
