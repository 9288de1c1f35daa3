"""Package metadata. The floors admit the versions in Kaggle's image, so installing there changes nothing."""

import runpy
from pathlib import Path

from setuptools import setup

FFMPEG = ["av>=19.2"]
ONNX = ["onnx>=1.17", "onnxruntime>=1.32"]
TABLES = ["openpyxl>=3.1", "pyarrow>=18"]
TFLITE = ["ai-edge-litert>=2.5"]
TRANSFORMERS = ["transformers>=5.15"]
FAST = ["onnx>=1.17", "onnxscript>=0.7", "openvino>=2026.5"]
DEV = [
    "build",
    "crowsetta>=5.1",
    "distributed",
    "ipykernel",
    "mypy",
    "nbclient",
    "psutil",
    "pytest",
    "ruff",
    "sed_eval",
    "types-PyYAML",
]
DOCS = ["mkdocs>=1.6.1,<2", "mkdocstrings[python]>=1.0.8"]

setup(
    name="kagglekit",
    version=runpy.run_path(str(Path(__file__).with_name("kagglekit") / "__init__.py"))["__version__"],
    description="Multi-label audio tagging for Kaggle: from a competition directory to an on-time submission.csv",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.12",
    packages=["kagglekit"],
    package_data={"kagglekit": ["py.typed"]},
    install_requires=[
        "filelock>=3.12",
        "joblib>=1.4",
        "librosa>=0.11",
        "llvmlite>=0.43",
        "matplotlib>=3.8",
        "numba>=0.60",
        "numpy>=2.0",
        "pandas>=2.2",
        "PyYAML>=6",
        "safetensors>=0.4",
        "scikit-learn>=1.6",
        "scipy>=1.15",
        "soundfile>=0.13",
        "soxr>=0.3.7",
        "timm>=1.0.15",
        "torch>=2.10",
        "tqdm>=4.66",
    ],
    extras_require={
        "augment": ["audiomentations>=0.43"],
        "fast": FAST,
        "ffmpeg": FFMPEG,
        "onnx": ONNX,
        "tables": TABLES,
        "tflite": TFLITE,
        "transformers": TRANSFORMERS,
        "dev": DEV + FAST + FFMPEG + ONNX + TABLES + TFLITE + TRANSFORMERS,
        "docs": DOCS,
    },
    entry_points={"console_scripts": ["kagglekit = kagglekit.cli:main"]},
)
