// Runs every test. AGRISEG_SEED_FACTOR scales the number of random cases.
#include "custom_ops/tests/test_runner.h"

int main() {
  for (const auto& [name, run] : agriseg::test::tests) {
    run();
    std::printf("ok  %s\n", name);
    std::fflush(stdout);
  }
  return agriseg::test::tests.empty();
}
