"""Builds gpucache/cuda/copy_frames.ptx from its source, or with --check, compares the two."""

import argparse
import ctypes
import sys
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "gpucache/cuda/copy_frames.cu"
PTX = SOURCE.with_suffix(".ptx")
OPTIONS = [b"--gpu-architecture=compute_70"]


def build() -> bytes:
    """Returns the PTX, or exits with the compiler's log."""
    # The dev extra pins this compiler, so that the output is the same everywhere.
    package = metadata.distribution("nvidia-cuda-nvrtc-cu12")
    directory = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(next(directory.glob("libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(directory / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), SOURCE.read_bytes(), SOURCE.name.encode(), 0, None, None
    )

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value

    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)):
        sys.exit(output("ProgramLog").decode())
    return output("PTX").rstrip() + b"\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PTX.write_bytes(build())
    elif PTX.read_bytes() != build():
        sys.exit(f"{PTX.name} was not built from {SOURCE.name}; run scripts/build_ptx.py")


if __name__ == "__main__":
    main()
