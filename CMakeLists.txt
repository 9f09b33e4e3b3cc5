# Builds the engine without Python or torch, for the C++ tests and the sanitizers. setup.py builds the modules that
# users import, from the same list of sources; -DPYLOADER_PYTHON=ON builds them here too, for editors and debuggers.
cmake_minimum_required(VERSION 3.20)
project(pyloader CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

set(PYLOADER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
option(PYLOADER_PYTHON "Also build the Python modules" OFF)

add_compile_options(-Wall -Wextra -Werror -ffp-contract=off -fno-trapping-math)
# GCC 12 gives these false alarms inside libstdc++.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-array-bounds;-Wno-stringop-overflow;-Wno-stringop-overread>")
if(PYLOADER_SANITIZE)
  add_compile_options(-fsanitize=${PYLOADER_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PYLOADER_SANITIZE})
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/sources.txt)
function(sources_in result starts)
  file(STRINGS csrc/sources.txt names REGEX "^(${starts})")
  list(TRANSFORM names PREPEND csrc/)
  set(${result} ${names} PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)

# It has neither Python's nor torch's headers on its path, which keeps both out of it.
sources_in(engine_sources "order|chunk|source|gather|image|av|pipeline|workers")
add_library(engine STATIC ${engine_sources})
target_include_directories(engine PUBLIC csrc)
target_link_libraries(engine PUBLIC Threads::Threads)
if(CMAKE_UNITY_BUILD)
  # Each folder as one file compiles several times faster. setup.py compiles them singly, and so finds a missing include.
  set_target_properties(engine PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${engine_sources})
    string(REGEX MATCH "^csrc/([a-z]+)" folder ${source})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
  endforeach()
endif()
foreach(codec JPEG PNG)
  find_package(${codec})
  if(${codec}_FOUND)
    target_compile_definitions(engine PUBLIC PYLOADER_${codec})
    target_link_libraries(engine PUBLIC ${codec}::${codec})
  endif()
endforeach()

file(GLOB test_sources CONFIGURE_DEPENDS tests/csrc/*.cpp)
add_executable(engine_tests ${test_sources})
target_link_libraries(engine_tests PRIVATE engine)
set_target_properties(engine_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
enable_testing()
add_test(NAME engine_tests COMMAND engine_tests)

if(PYLOADER_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  function(ask_python result code)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
    set(${result} ${answer} PARENT_SCOPE)
  endfunction()
  ask_python(pybind11_include "import pybind11; print(pybind11.get_include())")
  ask_python(torch_root "import torch; print(torch.__path__[0])")
  ask_python(transfer
             "import runpy, torch; print(runpy.run_path('pyloader/_util/build.py')['transfer_module_name'](torch.__version__))")

  sources_in(core_sources "bindings/core")
  Python_add_library(_core MODULE WITH_SOABI ${core_sources})
  target_include_directories(_core SYSTEM PRIVATE ${pybind11_include})
  target_link_libraries(_core PRIVATE engine)
  target_compile_options(_core PRIVATE -O0 -g1)  # pybind11 is slow to optimise, above all under the sanitizers.

  find_path(FFMPEG_HEADERS libavformat/avformat.h)
  if(FFMPEG_HEADERS)
    Python_add_library(_ffmpeg MODULE WITH_SOABI csrc/bindings/ffmpeg.cpp)
    target_include_directories(_ffmpeg PRIVATE csrc)
    target_link_libraries(_ffmpeg PRIVATE avformat avcodec avutil swscale soxr)
    add_dependencies(_core _ffmpeg)
  endif()

  sources_in(transfer_sources "bindings/torch")
  Python_add_library(${transfer} MODULE WITH_SOABI ${transfer_sources})
  target_compile_definitions(${transfer} PRIVATE TORCH_EXTENSION_NAME=${transfer})
  target_include_directories(${transfer} PRIVATE csrc)
  target_include_directories(${transfer} SYSTEM PRIVATE ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
  target_link_directories(${transfer} PRIVATE ${torch_root}/lib)
  target_link_libraries(${transfer} PRIVATE c10 torch_cpu torch_python)
endif()
