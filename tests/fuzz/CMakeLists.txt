# Each runs a number of inputs, so that a busy machine tries as many as an idle one.

add_executable(pagewell_heap_fuzzer heap_fuzzer.cpp)
target_link_libraries(pagewell_heap_fuzzer PRIVATE pagewell_test_support)
target_link_options(pagewell_heap_fuzzer PRIVATE -fsanitize=fuzzer)
# With no corpus, inputs would stay too short to reach a limit or a second pause.
add_test(NAME heap_fuzzer COMMAND pagewell_heap_fuzzer -seed=1 -runs=3500 -max_total_time=120
         -max_len=1024 -len_control=0)

add_executable(pagewell_message_fuzzer message_fuzzer.cpp)
target_link_libraries(pagewell_message_fuzzer PRIVATE pagewell)
target_link_options(pagewell_message_fuzzer PRIVATE -fsanitize=fuzzer)
add_test(NAME message_fuzzer COMMAND pagewell_message_fuzzer -seed=1 -runs=120000 -max_total_time=60 -max_len=512)

add_executable(pagewell_turns_fuzzer turns_fuzzer.cpp)
target_link_libraries(pagewell_turns_fuzzer PRIVATE pagewell)
target_link_options(pagewell_turns_fuzzer PRIVATE -fsanitize=fuzzer)
add_test(NAME turns_fuzzer COMMAND pagewell_turns_fuzzer -seed=1 -runs=30000 -max_total_time=60 -max_len=4096 -len_control=0)
