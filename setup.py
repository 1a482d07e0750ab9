from Cython.Build import cythonize
from setuptools import setup

setup(ext_modules=cythonize("tlstore/**/*.pyx", build_dir="build/cython", language_level=3))
