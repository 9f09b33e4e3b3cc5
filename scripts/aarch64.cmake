# Cross-compiles for 64-bit Arm, with the optimisation that users get. The codecs are built if their arm64 packages are installed.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CXX_FLAGS_INIT "-O3 -Wno-psabi -Wno-restrict") # GCC 12 warns wrongly inside std::string at -O3.
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)
