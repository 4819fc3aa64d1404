"""Builds the Cython host code. It needs a C compiler, and neither torch nor nvcc."""

import sys
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "nonecheck": True,
    "auto_pickle": False,
}
FLAGS = ["-O2", "-g0", "-fno-strict-aliasing", "-fno-plt"]


class BuildWithOpenMP(build_ext):
    """Adds OpenMP where the compiler has it. Without it, kernels run on one thread."""

    def build_extensions(self) -> None:
        if self.has_openmp():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        else:
            print("accel: this compiler has no OpenMP, so CPU kernels will use one thread", file=sys.stderr)
        super().build_extensions()

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], output_dir=folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", output_dir=folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


extensions = [
    Extension(".".join(source.with_suffix("").parts), [str(source)], extra_compile_args=[*FLAGS])
    for source in sorted(Path("accel").glob("*/*.pyx"))
]
setup(
    ext_modules=cythonize(extensions, build_dir="build", compiler_directives=DIRECTIVES),
    cmdclass={"build_ext": BuildWithOpenMP},
)
