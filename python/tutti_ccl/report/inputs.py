"""Tells what kind of file an input is, by its contents."""

from pathlib import Path

from . import logs, records
from .model import UNKNOWN, BadInput, Results, find_collective

MAX_BYTES = 256 << 20


def _read_file(path: Path, results: Results, collective: str | None, partial: bool) -> None:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_BYTES + 1) if path.stat().st_size <= MAX_BYTES else None
    if text is None or len(text) > MAX_BYTES:
        raise BadInput(f"it is larger than {MAX_BYTES >> 20} MiB")
    before = len(results.measurements)
    if not text.strip():
        raise BadInput("it is empty")
    if "\0" in text[:1000]:
        raise BadInput("it is not UTF-8 text. Unpack it, or save it as UTF-8")
    if logs.looks_like_log(text):
        logs.read_log(text, results, collective, find_collective(path.name) or UNKNOWN, partial)
    elif records.looks_like_json(text):
        records.read_json(text, results)
    elif records.looks_like_csv(text):
        records.read_csv(text, results)
    else:
        raise BadInput("it is not the log, JSON or CSV of a perf program: it has no column titles that one writes")
    if len(results.measurements) == before:
        raise BadInput("it has no measurements")


def read(path: Path, collective: str | None = None, partial: bool = False) -> Results:
    """Reads a file, or all the files of a folder."""
    results = Results()
    files = sorted(file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    if not files:
        raise BadInput(f"{path}: the folder has no files")
    for file in files:
        warned = len(results.warnings)
        try:
            _read_file(file, results, collective, partial)
        except BadInput as error:
            raise BadInput(f"{file}: {error}") from None
        results.warnings[warned:] = [f"{file}: {warning}." for warning in results.warnings[warned:]]
    return results
