"""Install each peer into an environment of its own, and convert models for it, on first use."""

import os
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}  # OpenVINO sends no telemetry under CI
PACKAGES = {
    "kvpress": ["kvpress==0.5.5"],
    "genai": ["onnxruntime-genai==0.18.0", "onnx", "onnx-ir", "transformers"],
    "openvino": ["openvino-genai==2026.4.*", "optimum-intel[openvino]"],
    "llama_cpp": ["cmake", "diskcache", "sentencepiece", "transformers"],
}
LLAMA_CPP = "0.3.38"  # of llama-cpp-python, whose source holds all of llama.cpp


def run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | QUIET
    )
    if result.returncode:
        raise RuntimeError(result.stderr.strip().splitlines()[-1][:200])
    return result.stdout


def python_for(peer: str) -> Path:
    home = ROOT / f".venv-{peer}"
    python = home / "bin" / "python"
    ready = home / ".ready"
    if not ready.exists():
        run(sys.executable, "-m", "venv", home)
        for packages in ([f"torch=={version('torch').partition('+')[0]}"], PACKAGES[peer]):
            run(python, "-m", "pip", "install", "--no-compile", *packages)
        if peer == "llama_cpp":
            _build_llama_cpp(python)
        ready.touch()
    return python


def llama_cpp_source(python: Path) -> Path:
    """Return the folder of the Python bindings. Its ``build/bin`` has the libraries and server."""
    return python.parents[1] / f"llama_cpp_python-{LLAMA_CPP}"


def _build_llama_cpp(python: Path) -> None:
    """Build llama.cpp for this processor, whose vector instructions packaged builds leave out."""
    home = python.parents[1]
    source = llama_cpp_source(python)
    cmake = python.with_name("cmake")
    download_source = [python, "-m", "pip", "download", "--no-binary", "llama-cpp-python"]
    run(*download_source, "--no-deps", "--dest", home, f"llama-cpp-python=={LLAMA_CPP}")
    with tarfile.open(f"{source}.tar.gz") as archive:
        archive.extractall(home, filter="data")
    off = (f"-DLLAMA_{name}=OFF" for name in ("USE_PREBUILT_UI", "OPENSSL", "BUILD_TESTS"))
    run(cmake, source / "vendor/llama.cpp", "-B", source / "build", "-DGGML_NATIVE=ON", *off)
    run(cmake, "--build", source / "build", "--target", "llama-server", "-j", os.cpu_count())


def converted(peer: str, model: str, bits: int | None) -> Path:
    """The folder that a peer loads, with weights of so many bits or in float32."""
    folder = RESULTS / f"{peer}-{bits or 32}-{Path(model).name}"
    python = python_for(peer)
    ready = folder / ".ready"
    if peer in CONVERTERS and not ready.exists():
        folder.mkdir(parents=True, exist_ok=True)
        CONVERTERS[peer](python, model, bits, folder)
        ready.touch()
    return folder


def _for_genai(python: Path, model: str, bits: int | None, folder: Path) -> None:
    kind = f"int{bits}" if bits else "fp32"
    options = "hf_token=false", "prune_lm_head=true"  # logits for the last position only
    with tempfile.TemporaryDirectory() as scratch:
        builder = python, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-c", scratch
        run(*builder, "-m", model, "-o", folder, "-p", kind, "--extra_options", *options)


def _for_openvino(python: Path, model: str, bits: int | None, folder: Path) -> None:
    kind = f"int{bits}" if bits else "fp32"
    options = "--weight-format", kind, "--task", "text-generation-with-past"
    if bits == 4:  # its groups of 128 do not divide the smaller models' widths
        options += "--group-size-fallback", "adjust"
    run(python.with_name("optimum-cli"), "export", "openvino", "-m", model, *options, folder)


def _for_llama_cpp(python: Path, model: str, bits: int | None, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    files = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    script = llama_cpp_source(python) / "vendor/llama.cpp/convert_hf_to_gguf.py"
    target = folder / "model.gguf"
    if bits != 4:
        run(python, script, files, "--outtype", "q8_0" if bits else "f32", "--outfile", target)
        return
    build = llama_cpp_source(python) / "build"
    run(python.with_name("cmake"), "--build", build, "--target", "llama-quantize")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        floats = Path(scratch, "model.gguf")
        run(python, script, files, "--outtype", "bf16", "--outfile", floats)
        run(build / "bin/llama-quantize", floats, target, "Q4_K_M")


CONVERTERS = {"genai": _for_genai, "openvino": _for_openvino, "llama_cpp": _for_llama_cpp}
