#include <cfloat>
#include <string>
#include <thread>

#include "custom_ops/tests/random_energies.h"

namespace agriseg::test {
namespace {

void CheckByEnumeration(const Energy& energy) {
  const Labels labels = energy.Solve();
  CHECK(energy.ComputeDelta(energy.GetInitialLabels(), labels) <= 0);
  CHECK(energy.FindBestMoveByEnumeration(labels) >= -GetTolerance(energy, labels));
}

TEST(NoExpansionMoveImprovesTheResult) {
  ForEachSeed(1500, [](Random& random) { CheckByEnumeration(Energy(DrawTinyConfig(random), random)); });
}

TEST(ExtremeMagnitudesAreSolved) {
  ForEachSeed(1000, [](Random& random) {
    EnergyConfig config = DrawTinyConfig(random);
    if (random.DrawOneIn(2)) {
      config.scale = DrawChoice(random, {0x1p-100f, 0x1p-30f, 0x1p30f, 0x1p90f});
    } else {
      config.outlier_scale = DrawChoice(random, {1e-20f, 1e3f, 1e6f, 1e12f, 1e28f});
    }
    CheckByEnumeration(Energy(config, random));
  });
}

TEST(UnariesMayReachTheLargestFloat) {
  ForEachSeed(200, [](Random& random) {
    EnergyConfig config = DrawConfig(random, random.DrawOneIn(10) ? 32 : 2, 32, 5);
    if (random.DrawOneIn(3)) config.tables = TableKind::kAny;
    Energy energy(config, random);
    for (float& cost : energy.unary)
      cost = random.DrawOneIn(8) ? DrawChoice(random, {FLT_MAX, -FLT_MAX}) : cost;
    CHECK(energy.ComputeDelta(energy.GetInitialLabels(), energy.Solve()) <= 0);
  });
}

TEST(MovesNeverRaiseTheEnergyWithAnyTables) {
  ForEachSeed(300, [](Random& random) {
    EnergyConfig config = DrawConfig(random, 1 + random.DrawBelow(random.DrawOneIn(8) ? 60 : 8),
                                     1 + random.DrawBelow(40), 1 + random.DrawBelow(12));
    config.tables = TableKind::kAny;
    const Energy energy(config, random);
    CHECK(energy.Solve({0, 1}) == energy.GetInitialLabels());
    const auto expansion_only = [&](int sweeps) { return energy.Solve({sweeps, 1, false, true}); };
    CHECK(energy.ComputeDelta(energy.GetInitialLabels(), expansion_only(1)) <= 0);
    CHECK(energy.ComputeDelta(expansion_only(1), expansion_only(2)) <= 0);
    CHECK(energy.ComputeDelta(energy.GetInitialLabels(), expansion_only(-1)) <= 0);
  });
}

void CheckByCuts(const Energy& energy) {
  const Labels labels = energy.Solve();
  CHECK(energy.ComputeDelta(energy.GetInitialLabels(), labels) <= 0);
  CHECK(energy.FindBestMoveByCuts(labels) >= -GetTolerance(energy, labels) / 100);
  CHECK(energy.Solve({-1, 3}) == labels);
  CHECK(energy.Solve({-1, 1, true}) == labels);
}

// With strong smoothing, these use the message-passing warm start.
TEST(LargerGraphsEndAtALocalMinimumOnEveryInstructionSet) {
  ForEachSeed(60, [](Random& random) {
    CheckByCuts(Energy(
        DrawConfig(random, 20 + random.DrawBelow(40), 20 + random.DrawBelow(40), 2 + random.DrawBelow(18)),
        random));
  });
}

TEST(BandsEndAtALocalMinimumOnAnyNumberOfThreads) {
  ForEachSeed(8, [](Random& random) {
    // Two bands, or six, which are merged in two steps.
    EnergyConfig config = DrawConfig(random, (current_seed % 3 ? 65 : 195) + random.DrawBelow(9), 745, 3);
    config.grid = true;
    config.smoothing = current_seed % 2 ? 0.25f : 2;
    CheckByCuts(Energy(config, random));
  });
}

TEST(MaximumLabelCountIsSolved) {
  ForEachSeed(8, [](Random& random) {
    const bool large = current_seed == 0;
    EnergyConfig config =
        DrawConfig(random, large ? 32 : 3, large ? 32 : 4, current_seed % 2 ? 65 : expansion::kMaxLabels);
    if (large) config.mixed = true, config.tables = TableKind::kTruncatedLinear, config.smoothing = 1;
    CheckByCuts(Energy(config, random));
  });
}

TEST(EachDiverseLabellingIsALocalMinimumOfThePenalizedEnergy) {
  ForEachSeed(60, [](Random& random) {
    const bool bands = current_seed == 0;
    EnergyConfig config = DrawConfig(random, bands ? 66 : 1 + random.DrawBelow(30), bands ? 745 : 30,
                                     bands ? 3 : 2 + random.DrawBelow(11));
    if (bands) config.grid = true, config.smoothing = 0.25f;
    if (!bands && random.DrawOneIn(4)) config.tables = TableKind::kAny;
    Energy energy(config, random);
    const expansion::Options options{-1, 2, false, false, 4, 0.5f};
    const Labels all = energy.Solve(options);
    for (int round = 0; round < options.count; ++round) {
      const Labels labels(all.begin() + round * energy.nodes, all.begin() + (round + 1) * energy.nodes);
      CHECK(round > 0 || labels == energy.Solve());
      CHECK((config.tables == TableKind::kAny
                 ? energy.FindBestSingleNodeDelta(labels)
                 : energy.FindBestMoveByCuts(labels)) >= -GetTolerance(energy, labels) / 100);
      for (int p = 0; p < energy.nodes; ++p) {
        if (energy.present[p]) energy.unary[p * energy.L + labels[p]] += options.diversity;
      }
    }
  });
}

TEST(CallsOnSeveralThreadsDoNotInterfere) {
  Random random(0);
  const Energy energy({128, 400, 4, true, true, TableKind::kMetric, false, 0.25f}, random);
  const Labels expected = energy.Solve();
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back([&] { CHECK(energy.Solve({-1, 2}) == expected); });
  for (std::thread& thread : threads) thread.join();
}

TEST(InvalidValueIsRejectedWithItsInputName) {
  ForEachSeed(400, [](Random& random) {
    EnergyConfig config = random.DrawOneIn(10) ? DrawConfig(random, 40, 40, 3) : DrawTinyConfig(random);
    config.has_excluded_values = false;
    Energy energy(config, random);
    const int node = random.DrawBelow(energy.nodes), edge = random.DrawBelow(2 * energy.nodes), L = energy.L;
    const float invalid_cost = DrawChoice(random, {NAN, -NAN, -INFINITY}),
                invalid_edge_cost = DrawChoice(random, {invalid_cost, FLT_MAX});
    std::string expected_name;
    const int error_kind = random.DrawBelow(6);
    if (error_kind == 0) {
      expected_name = "unary", std::fill_n(&energy.unary[node * L], L, INFINITY);
    } else if (error_kind == 1) {
      expected_name = "initial", energy.config.initial = true,
      energy.initial[node] = DrawChoice(random, {-1, L, 255, 256, INT32_MIN});
    } else if (error_kind == 2 && !config.grid) {
      expected_name = "edges",
      energy.endpoints[2 * edge + random.DrawBelow(2)] = DrawChoice(random, {-2, energy.nodes, INT32_MAX});
    } else if (error_kind == 3 && config.mixed) {
      expected_name = "tables", energy.tables[random.DrawBelow(energy.tables.size())] = invalid_edge_cost;
    } else if (error_kind == 4 && energy.EdgeExists(edge) && config.mixed) {
      expected_name = "weights",
      energy.weights[edge * energy.K + random.DrawBelow(energy.K)] = invalid_edge_cost;
    } else if (error_kind == 4 && energy.EdgeExists(edge)) {
      expected_name = "tables", energy.dense[edge * L * L + random.DrawBelow(L * L)] = invalid_edge_cost;
    } else {
      expected_name = "unary", energy.unary[node * L + random.DrawBelow(L)] = invalid_cost;
    }
    std::string message;
    try {
      energy.Solve({-1, 1, random.DrawOneIn(2)});
    } catch (const std::invalid_argument& error) {
      message = error.what();
    }
    CHECK(message.rfind(expected_name + "[", 0) == 0);
  });
}

}  // namespace
}  // namespace agriseg::test
