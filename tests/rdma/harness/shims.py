"""shims.py FOLDER: lets the unmodified engine wheels load on a machine that has no GPU.

They link GPU and RPC libraries that a transfer of host memory never needs. The stand-ins built
here are for tests only. Only hip.c, under MoRI's XGMI backend, takes part in moving bytes.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

PACKAGES = Path(sysconfig.get_path("platlib"))
HIP_SOURCE = Path(__file__).with_name("hip.c")
SYSTEM_VERBS = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1"
MORI_PARTS = ("application", "cco", "collective", "io", "metrics", "ops", "pybinds", "shmem")
# Looked up at run time, so no symbol table lists them.
SMI_CALLS = (
    "init",
    "shut_down",
    "status_string",
    "num_monitor_devices",
    "dev_pci_id_get",
    "is_P2P_accessible",
    "topo_get_link_type",
    "topo_get_link_weight",
)
HIP_NO_DEVICE, HSA_ERROR = 100, 0x1000

BODIES = {
    # MoRI exits unless it is told of a GPU.
    "rsmi_num_monitor_devices": "int {}(unsigned *count) {{ *count = 1; return 0; }}",
    "rsmi_dev_pci_id_get": "int {}(unsigned gpu, unsigned long *id) {{ *id = 0; return 0; }}",
}


class Symbol(NamedTuple):
    name: str
    version: str
    is_function: bool


def wanted_by_mori():
    symbols = {}
    for part in MORI_PARTS:
        library = PACKAGES / "mori" / f"libmori_{part}.so"
        table = subprocess.check_output(["readelf", "--dyn-syms", "--wide", library], text=True)
        for kind, name, version in re.findall(r"(\w+) +\w+ +\w+ +UND ([^@\s]+)@?(\S*)", table):
            symbols[name] = Symbol(name, version, kind == "FUNC")
    return sorted(symbols.values())


def define(symbol, result):
    if not symbol.is_function:
        return f"char {symbol.name}[1024];"
    return BODIES.get(symbol.name, f"long {{}}(void) {{{{ return {result}; }}}}").format(
        symbol.name
    )


def build(library, symbols=(), result=0, written=""):
    """Each of `symbols` that the C in `written` doesn't define only returns `result`."""
    command = ["gcc", "-shared", "-fPIC", "-o", library, f"-Wl,-soname,{library.name}"]
    if versions := sorted({symbol.version for symbol in symbols} - {""}):
        script = library.with_name(f"{library.name}.versions")
        with script.open("w") as file:
            for version in versions:
                names = "".join(f"{s.name};" for s in symbols if s.version == version)
                print(version, "{", names, "};", file=file)
        command.append(f"-Wl,--version-script={script}")
    defined = set(re.findall(r"(?m)^\w[\w *]*?(\w+)\(", written))
    source = "\n".join([written, *(define(s, result) for s in symbols if s.name not in defined)])
    subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)


def main(folder):
    lib, python = folder / "lib", folder / "python"
    lib.mkdir(parents=True)
    python.mkdir()

    wanted = wanted_by_mori()
    hip = [s for s in wanted if s.version.startswith("hip_")]
    build(lib / "libamdhip64.so.7", hip, HIP_NO_DEVICE, HIP_SOURCE.read_text())
    hsa = [s for s in wanted if s.version.startswith("ROCR_")]
    build(lib / "libhsa-runtime64.so.1", hsa, HSA_ERROR)
    build(lib / "librocm_smi64.so.1", [Symbol(f"rsmi_{call}", "", True) for call in SMI_CALLS])
    build(lib / "libprotobuf.so.23", [s for s in wanted if re.search("grpc|protobuf|gpr_", s.name)])
    for name in ("libgrpc++.so.1", "libgrpc.so.10", "libgpr.so.10"):
        build(lib / name)

    # MoRI and NIXL import torch, to name the type of an argument that kvbus never passes.
    (python / "torch.py").write_text("class Tensor:\n    pass\n")

    # NIXL's own copy of libibverbs can't load Debian's Soft-RoCE driver.
    (bundled,) = (PACKAGES / "nixl_cu12.libs").glob("libibverbs-*")
    bundled.unlink()
    bundled.symlink_to(SYSTEM_VERBS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
