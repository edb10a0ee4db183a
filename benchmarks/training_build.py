"""ONNX Runtime's training build, which cannot share an environment with the stock one.

Run as a program, this file is the other end: it answers pickled requests, and needs only NumPy.
"""

import pickle
import subprocess
import sys
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

REQUIREMENTS = ("onnxruntime-training-cpu==1.19.2", "numpy<2", "packaging")


class Runner:
    """A session with its feeds. Arrays cross as bytes, as the two NumPys' pickles differ."""

    def load(self, model: bytes, threads: int, feeds: dict[str, Any]) -> None:
        """Starts a session for a model."""
        options = self.options()
        options.intra_op_num_threads = threads
        self.session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.feeds = {
            name: np.frombuffer(data, dtype).reshape(shape)
            for name, (data, dtype, shape) in feeds.items()
        }

    def options(self) -> Any:
        """Returns what a session starts from."""
        return ort.SessionOptions()

    def results(self) -> list[bytes]:
        """Returns the outputs of one run."""
        return [result.tobytes() for result in self.session.run(None, self.feeds)]

    def seconds(self, repeats: int) -> float:
        """Returns the time of one run."""
        return timeit.timeit(lambda: self.session.run(None, self.feeds), number=repeats) / repeats


class TrainingBuild:
    """A Runner in a process of the training build's environment, which this sets up if need be."""

    def __init__(self, folder: Path) -> None:
        python = folder / "bin" / "python"
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            install = ["-m", "pip", "install", "--quiet", "--no-deps", *REQUIREMENTS]
            subprocess.run([python, *install], check=True)
            (folder / "ready").touch()
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([python, "-I", __file__], stdin=pipe, stdout=pipe)

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            assert self.process.stdin is not None
            assert self.process.stdout is not None
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)

        return call


def main() -> None:
    """Calls a Runner's methods as stdin asks, until it ends."""
    runner = Runner()
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(getattr(runner, method)(*arguments), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
