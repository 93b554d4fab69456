# Builds the compiled ops and their C++ tests from the same sources as setup.py. No TensorFlow is needed.
#
#   bazel test //:solver_test
#   bazel build //:_agriseg_ops.so && install bazel-bin/_agriseg_ops.so agriseg_tf/ops/

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")

# setup.py has the same flags. Fused multiply-adds would make the labels depend on the processor.
FLAGS = [
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    "-fvisibility=hidden",
]

NON_SOLVER_SOURCES = [
    "custom_ops/tensorflow/**",
    "custom_ops/tests/**",
]

cc_library(
    name = "solvers",
    srcs = glob(
        ["custom_ops/**/*.cc"],
        exclude = NON_SOLVER_SOURCES,
    ),
    hdrs = glob(
        ["custom_ops/**/*.h"],
        exclude = NON_SOLVER_SOURCES,
    ),
    copts = FLAGS,
    linkopts = ["-pthread"],
    linkstatic = True,
)

# An empty stub with TensorFlow's soname records the dependency, which the real library satisfies at run time.
cc_binary(
    name = "tensorflow_stub.so",
    linkopts = ["-Wl,-soname,libtensorflow_framework.so.2"],
    linkshared = True,
)

cc_binary(
    name = "_agriseg_ops.so",
    srcs = glob(["custom_ops/tensorflow/*"]),
    additional_linker_inputs = select({
        "@platforms//os:macos": [],
        "//conditions:default": [":tensorflow_stub.so"],
    }),
    copts = FLAGS,
    linkopts = select({
        "@platforms//os:macos": ["-Wl,-undefined,dynamic_lookup"],
        "//conditions:default": [
            "-Wl,--no-as-needed",
            "$(location :tensorflow_stub.so)",
        ],
    }),
    linkshared = True,
    deps = [":solvers"],
)

cc_test(
    name = "solver_test",
    size = "small",
    timeout = "moderate",  # It takes seconds, but can exceed a minute on a loaded machine.
    srcs = glob(["custom_ops/tests/*"]),
    copts = FLAGS,
    deps = [":solvers"],
)
