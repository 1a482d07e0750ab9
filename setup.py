from Cython.Build import cythonize
from setuptools import setup

setup(
    ext_modules=cythonize(
        "tlstore/**/*.pyx",
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "autotestdict": False},
    )
)
