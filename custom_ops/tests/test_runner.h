// A minimal test runner without dependencies, so that sanitizer and cross builds take one command.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <utility>
#include <vector>

namespace agriseg::test {

inline std::vector<std::pair<const char*, void (*)()>> tests;

// Seeded by ForEachSeed. Only the generator's raw output is used, which is the same in every standard
// library.
class Random {
 public:
  explicit Random(int seed) : generator_(seed) {}
  int DrawBelow(int count) { return generator_() % count; }
  bool DrawOneIn(int count) { return DrawBelow(count) == 0; }
  float DrawUniform() { return DrawBelow(1 << 24) * 0x1p-24f; }

 private:
  std::mt19937 generator_;
};

inline int current_seed = -1;

template <class Body>
void ForEachSeed(int count, Body body) {
  const char* factor = std::getenv("AGRISEG_SEED_FACTOR");
  for (current_seed = 0; current_seed < count * (factor ? std::atof(factor) : 1); ++current_seed) {
    Random random(current_seed);
    body(random);
  }
}

}  // namespace agriseg::test

#define TEST(name)                                                          \
  void name();                                                              \
  const auto name##_entry = agriseg::test::tests.emplace_back(#name, name); \
  void name()

#define CHECK(condition)                                                                          \
  do {                                                                                            \
    if (condition) break;                                                                         \
    std::fprintf(stderr, "%s:%d: seed %d: %s\n", __FILE__, __LINE__, agriseg::test::current_seed, \
                 #condition);                                                                     \
    std::exit(1);                                                                                 \
  } while (false)
