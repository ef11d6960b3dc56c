# Sets PAGEWELL_CUDA_INCLUDE to the folder of cuda.h. Nothing of CUDA is linked: the driver is loaded at run time.

set(python_folders "")
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_folders COMMAND_ERROR_IS_FATAL ANY)
endif()
list(TRANSFORM python_folders APPEND /nvidia)
find_path(PAGEWELL_CUDA_INCLUDE cuda.h PATHS ${python_folders} PATH_SUFFIXES cu13/include cuda_runtime/include
          NO_DEFAULT_PATH)
find_path(PAGEWELL_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)

if(NOT PAGEWELL_CUDA_INCLUDE)
  message(FATAL_ERROR
    "Cannot find cuda.h. Run `pip install nvidia-cuda-runtime` and configure with -DPython_EXECUTABLE=<that Python>, "
    "or set CUDA_HOME to a CUDA toolkit, or name the header's folder with -DPAGEWELL_CUDA_INCLUDE=<folder>.")
endif()
message(STATUS "Using cuda.h from ${PAGEWELL_CUDA_INCLUDE}")
