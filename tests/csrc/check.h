// Just enough of a test runner that the C++ tests need nothing installed.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

inline std::vector<std::pair<const char*, void (*)()>>& all_tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

#define TEST(name)                                                                     \
  static void name();                                                                  \
  static const bool name##_registered = (all_tests().emplace_back(#name, name), true); \
  static void name()

#define CHECK(...)                                                                   \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::abort();                                                                  \
    }                                                                                \
  } while (false)

// The message of the Error that `action` throws, or an empty string.
template <class Error, class Action>
std::string message_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}
