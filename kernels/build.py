"""Compile kernels.cu to kernels.ptx, or with --check compare and inspect the checked-in file.

Run it as `"$(scripts/venv cuda)/bin/python" kernels/build.py`. It needs no GPU.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PTX = HERE / "kernels.ptx"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# Without contraction, a GPU rounds exactly as the CPU twin does.
OPTIONS = ["--gpu-architecture=compute_70", "--std=c++17", "--fmad=false", f"-I{HERE}"]
# At 64 registers or fewer, half of a multiprocessor's threads can be resident.
MOST_REGISTERS = 64


def compile_ptx() -> str:
    """Return the PTX that NVRTC makes of kernels.cu."""
    libraries = NVIDIA / "cuda_nvrtc" / "lib"
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(libraries / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    source = (HERE / "kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    if (log := text("ProgramLog")) or status:
        sys.exit(f"NVRTC ended with status {status}:\n{log}")
    return text("PTX")


def output(*command: str | Path) -> str:
    """Return all that a command prints, or exit with it if the command fails."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def inspect() -> list[str]:
    """Assemble the PTX for sm_90, and return what would make it slow."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        strict = [
            "--warn-on-local-memory-usage",
            "--warn-on-spills",
            "--warning-as-error",
        ]
        ptxas = NVIDIA / "cuda_nvcc" / "bin" / "ptxas"
        report = output(ptxas, "-arch=sm_90", "-v", *strict, PTX, "-o", cubin.name)
        listing = output(NVIDIA / "cu13" / "bin" / "nvdisasm", "--print-code", cubin.name)
    registers = dict(re.findall(r"(?s)entry function '(\w+)'.*?Used (\d+) reg", report))
    code = dict(re.findall(r"(?ms)^\.text\.(\w+):$(.*?)(?=^\.text\.|\Z)", listing))
    faults = []
    for name in re.findall(r"\.entry (\w+)", PTX.read_text()):
        needs = {"measure": ["LDG"], "pack": ["LDG", "STG"], "unpack": ["LDG", "STG"]}
        for access in needs.get(name.split("_")[0], []):
            if f"{access}.E.128" not in code[name]:
                faults.append(f"{name} has no 128-bit {access}")
        if re.search(r"\b(LDL|STL)\b", code[name]):
            faults.append(f"{name} uses local memory")
        if int(registers[name]) > MOST_REGISTERS:
            faults.append(f"{name} uses {registers[name]} registers")
    print(f"{len(code)} kernels, at most {max(map(int, registers.values()))} registers on sm_90")
    return faults


def main() -> None:
    """Write or check the PTX."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check
    ptx = compile_ptx()
    if not check:
        PTX.write_text(ptx)
    elif PTX.read_text() != ptx:
        sys.exit("kernels.ptx is stale: run kernels/build.py")
    if faults := inspect():
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
