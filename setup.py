from setuptools import Extension, setup

native = Extension(
    "kvbus.transport.copy._native",
    sources=["kvbus/transport/copy/module.c", "kvbus/transport/copy/loop.c"],
    depends=["kvbus/transport/copy/loop.h"],
    extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-Wall", "-Wextra"],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler, the NumPy loop takes over
)

setup(ext_modules=[native])
