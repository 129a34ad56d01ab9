"""Builds the two binaries: the op library, free of Python, and the pybind11 module for host-side objects."""

import os
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PLAN = runpy.run_path(str(Path(__file__).resolve().parent / "csrc" / "build_plan.py"))
BUILDERS = {"specops._ops": PLAN["build_op_library"], "specops._host": PLAN["build_host_module"]}


class NinjaBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The op library is tied to no Python version, and its name says so.
        if fullname.endswith("_ops"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        # Not pip's temporary folder, so that a rebuild compiles only what changed.
        binary = BUILDERS[ext.name](Path("build") / ext.name)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(binary, target)  # with a new date, or setuptools would keep a build of another kind


setup(
    ext_modules=[Extension(name, sources=[]) for name in BUILDERS],
    cmdclass={"build_ext": NinjaBuild},
    # pyproject.toml has no spelling of this that suits setuptools both before and after 77.
    license="Apache-2.0",
)
