"""The `Report` that an evaluation returns, which saves itself as JSON or as an HTML page."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from specdec import __version__
from specdec.engine.engine import Engine
from specdec.errors import SpecdecError
from specdec.report.results import ReportData
from specdec.support.formats import Format
from specdec.support.hardware import dtype_name, hardware_name

FORMAT = Format("specdec-report", 1)


@dataclass
class Report(ReportData):
    """An evaluation's results, verdicts and findings. Its attributes are its JSON form's keys."""

    def fields(self, outputs: bool = False) -> dict[str, Any]:
        """Return the report as a dictionary for JSON, without any prompt or completion text.

        With `outputs`, it includes the token ids of every prompt and completion.
        """
        fields = {key: value for key, value in asdict(self).items() if value is not None}
        for result in fields["results"] + fields["acceptance"]:
            result.pop("samples", None)
            if not outputs:
                result.pop("outputs", None)
        return fields

    def save(self, path: str | Path, outputs: bool = False) -> None:
        """Write the report to `path` as JSON.

        With `outputs`, the file includes all token ids, and only its owner can read it.
        """
        FORMAT.write(Path(path).expanduser(), self.fields(outputs), private=outputs)

    def save_page(self, path: str | Path, metrics: str | Path | None = None) -> None:
        """Write the report to `path` as one self-contained HTML page. It needs timed results.

        `metrics` is the path of a training run's metrics.jsonl, whose curves the page then shows.
        """
        if not self.results:
            raise SpecdecError(
                "The page shows timed results, and this report has none. Save it as JSON."
            )
        from specdec.report.page import write_page  # matplotlib is slow to import.

        metrics_path = None if metrics is None else Path(metrics).expanduser()
        write_page(self, Path(path).expanduser(), metrics_path)


def describe_environment(engine: Engine) -> dict[str, Any]:
    """Return a report's `environment` for an engine: hardware, versions, dtype and decode mode."""
    return describe_machine(engine.target.device, engine.target.dtype, engine.mode)


def describe_machine(device: torch.device, dtype: torch.dtype, decode_mode: str) -> dict[str, Any]:
    """Return a report's `environment`: hardware, threads, versions, dtype and decode mode."""
    return {
        "hardware": hardware_name(device),
        "threads": torch.get_num_threads(),
        "versions": {
            "specdec": __version__,
            "python": platform.python_version(),
            "torch": version("torch"),
            "transformers": version("transformers"),
        },
        "dtype": dtype_name(dtype),
        "decode_mode": decode_mode,
    }
