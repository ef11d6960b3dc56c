add_executable(pagewell_fuzz heap_fuzzer.cpp)
target_link_libraries(pagewell_fuzz PRIVATE pagewell_test_support)
target_link_options(pagewell_fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(pagewell_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(pagewell_message_fuzzer message_fuzzer.cpp)
target_link_libraries(pagewell_message_fuzzer PRIVATE pagewell)
target_link_options(pagewell_message_fuzzer PRIVATE -fsanitize=fuzzer)
add_test(NAME message_fuzzer COMMAND pagewell_message_fuzzer -seed=1 -max_total_time=10 -max_len=512)
