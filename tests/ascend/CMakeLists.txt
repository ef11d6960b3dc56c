# Under the real library's name, so that the driver's dlopen finds it loaded.
file(GLOB acl_sources CONFIGURE_DEPENDS acl_*.cpp)
add_library(acl_rt SHARED ${acl_sources})
target_include_directories(acl_rt PUBLIC .)
target_link_libraries(acl_rt PUBLIC pagewell)
# An RPATH, unlike a RUNPATH, comes before the LD_LIBRARY_PATH that CANN sets.
target_link_options(acl_rt INTERFACE LINKER:--disable-new-dtags)
# Its callers declare ACL's types for themselves, as they must for the real one.
target_compile_options(acl_rt PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fno-sanitize=function>)
