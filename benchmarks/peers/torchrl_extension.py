"""Rebuilds TorchRL's C++ sum tree from the sources in its wheel, if it does not load beside this PyTorch."""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from torch.utils import cpp_extension


def main() -> None:
    package = Path(importlib.util.find_spec("torchrl").origin).parent
    library = package / f"_torchrl{sysconfig.get_config_var('EXT_SUFFIX')}"
    try:
        importlib.util.module_from_spec(importlib.util.spec_from_file_location("_torchrl", library))
    except ImportError:
        print(f"rebuilding TorchRL's extension for PyTorch {torch.__version__}", file=sys.stderr)
    else:
        return
    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    built = library.with_suffix(".new")
    command = [
        *("c++", "-O3", "-std=c++20", "-shared", "-fPIC", "-w", "-DTORCH_EXTENSION_NAME=_torchrl"),
        *(f"-I{folder}" for folder in includes),
        *(package / "csrc" / source for source in ("pybind.cpp", "utils.cpp")),
        *(f"-L{folder}" for folder in cpp_extension.library_paths()),
        *("-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python", "-o", built),
    ]
    subprocess.run(command, check=True)
    built.replace(library)  # not written in place: uv links the file to its cache


if __name__ == "__main__":
    main()
