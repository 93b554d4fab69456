"""Builds the compiled ops. Everything else about the package is in pyproject.toml."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

# BUILD has the same flags. Fused multiply-adds would make the labels depend on the processor.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"]
TENSORFLOW_SONAME = "libtensorflow_framework.so.2"


def find_sources(pattern: str) -> list[str]:
    paths = Path("custom_ops").rglob(pattern)
    return sorted(path.as_posix() for path in paths if "tests" not in path.parts)


class BuildOps(build_ext):
    """Builds a plain shared library, which needs neither Python's headers nor TensorFlow's."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extensions(self) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(files: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda file: compile_serially([file], **options)[0], files))

        # Each instruction set's solver takes many seconds, and setuptools would use one core.
        self.compiler.compile = compile_in_parallel
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        try:
            ext.extra_link_args = ["-pthread", *self.get_tensorflow_link_flags()]
            super().build_extension(ext)
        except (BaseError, CCompilerError) as error:
            if not ext.optional:
                raise
            print(
                f"WARNING: the compiled ops did not build: {error}\n"
                "The package installs without them. Data tools, the softmax models and exported models work; "
                "ops.alpha_expansion, and so every SSVM, does not. "
                "To get them, install a C++17 compiler and install the package again.",
                file=sys.stderr,
            )

    def get_tensorflow_link_flags(self) -> list[str]:
        """Return linker flags that defer resolving the C API until TensorFlow loads the library."""
        if sys.platform == "darwin":
            return ["-undefined", "dynamic_lookup"]
        # An empty stub with TensorFlow's soname records the dependency, which the real library satisfies.
        stub = Path(self.build_temp, TENSORFLOW_SONAME)
        source = stub.with_name("empty.cc")
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text("")
        objects = self.compiler.compile([str(source)], output_dir=self.build_temp)
        self.compiler.link_shared_object(
            objects, str(stub), extra_postargs=[f"-Wl,-soname,{TENSORFLOW_SONAME}"]
        )
        return ["-Wl,--no-as-needed", str(stub)]

    def run(self) -> None:
        # An explicit in-place build must succeed, whereas an install is still useful without the ops.
        for ext in self.extensions:
            ext.optional = self.editable_mode or not self.inplace
        super().run()

    def copy_file(self, infile: str, outfile: str, *args: object, **kwargs: object) -> tuple[str, bool]:
        # Replace by renaming, because overwriting a library crashes every process that has it loaded.
        temporary_path = f"{outfile}.{os.getpid()}.partial"
        super().copy_file(infile, temporary_path)
        Path(temporary_path).replace(outfile)
        return outfile, True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


ops = Extension(
    "agriseg_tf.ops._agriseg_ops",
    sources=find_sources("*.cc"),
    depends=find_sources("*.h"),
    include_dirs=["."],
    extra_compile_args=FLAGS,
    language="c++",
)

setup(ext_modules=[ops], cmdclass={"build_ext": BuildOps, "bdist_wheel": AnyPythonWheel})
