# Instruments every target that is defined after this point.

if(PAGEWELL_FUZZ)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "PAGEWELL_FUZZ needs libFuzzer. Use a new build folder and -DCMAKE_CXX_COMPILER=clang++-19.")
  endif()
  add_compile_options(-fsanitize=fuzzer-no-link)
  if(NOT PAGEWELL_SANITIZE)
    set(PAGEWELL_SANITIZE address,undefined)
  endif()
endif()

if(PAGEWELL_SANITIZE)
  add_compile_options(-fsanitize=${PAGEWELL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PAGEWELL_SANITIZE})
endif()
