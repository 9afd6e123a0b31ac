from setuptools import Extension, setup

native = Extension(
    "kvbus.transport.copy._native",
    sources=[f"kvbus/transport/copy/{name}.c" for name in ("module", "loop", "sums")],
    depends=[f"kvbus/transport/copy/{name}.h" for name in ("loop", "cursor", "stores")],
    extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-Wall", "-Wextra"],
    extra_link_args=["-pthread"],
    optional=True,  # without a compiler, the NumPy loop takes over
)

sigterm = Extension(
    "kvbus.manager._sigterm",
    sources=["kvbus/manager/sigterm.c"],
    extra_compile_args=["-std=gnu11", "-Wall", "-Wextra"],
    libraries=["rt"],
    optional=True,  # without it, SIGTERM waits for the main thread
)

setup(ext_modules=[native, sigterm])
