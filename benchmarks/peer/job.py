"""The files through which the benchmark talks with a PyTorch process, and what both sides report."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Measurement:
    """One side's figures for one workload. Times are per step."""

    median_ms: float
    min_ms: float
    max_ms: float
    compile_s: float
    error: float  # relative to PyTorch in strict FP32
    device: str
    versions: str
    launches: int | None = None
    device_bytes: int | None = None
    cached_compile_s: float | None = None
    losses: list[float] = field(default_factory=list)  # of the first training steps
    details: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    folder: Path

    @property
    def weights(self) -> Path:
        return self.model.with_suffix(".safetensors")

    @property
    def model(self) -> Path:
        """What mpc.export makes of a module that is not bundled."""
        return self.folder / "model.net"

    @property
    def export_seconds(self) -> Path:
        return self.folder / "export-seconds.txt"

    @property
    def inputs(self) -> Path:
        """A folder with NAME.npy for each input."""
        return self.folder / "inputs"

    @property
    def expected(self) -> Path:
        """The output, or the first losses. Written last, so it shows that weights and inputs are whole."""
        return self.folder / "expected.npy"

    @property
    def compiled(self) -> Path:
        """Appears once PyTorch has compiled and is waiting for the GPU."""
        return self.folder / "compiled"

    @property
    def log(self) -> Path:
        return self.folder / "torch.log"

    @property
    def profile(self) -> Path:
        return self.folder / "torch-kernels.txt"

    @property
    def sides(self) -> Path:
        """A line of JSON for each side of bench_modules.py that has been timed."""
        return self.folder / "sides.jsonl"

    def save_peer(self, measurement: Measurement) -> None:
        (self.folder / "torch.json").write_text(json.dumps(asdict(measurement)))

    def load_peer(self) -> Measurement | None:
        path = self.folder / "torch.json"
        return Measurement(**json.loads(path.read_text())) if path.exists() else None
