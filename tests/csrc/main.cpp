#include "check.h"

int main() {
  for (const auto& [name, test] : all_tests()) {
    std::printf("%s\n", name);
    std::fflush(stdout);
    test();
  }
  std::printf("%zu C++ tests passed\n", all_tests().size());
}
