import sys

from Cython.Build import cythonize
from setuptools import Extension, setup

# Debugging symbols are two thirds of a wheel. Windows keeps them in separate files anyway.
strip = {"darwin": ["-Wl,-S", "-Wl,-x"], "win32": []}.get(sys.platform, ["-s"]) if "bdist_wheel" in sys.argv else []

setup(
    ext_modules=cythonize(
        Extension("*", ["tlstore/**/*.pyx"], extra_link_args=strip),
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "autotestdict": False},
    )
)
