"""The process that the preload library starts for each session. `ortnorm/preload_protocol.py` has their protocol."""

import os
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

from ortnorm.errors import OrtnormError
from ortnorm.preload_protocol import Candidate, SessionFlag
from ortnorm.rewrites import Choices, validate_choices
from ortnorm.session.launcher import RunConfig, read_run_config
from ortnorm.session.model_loader import SAVES_MODEL_REASON, LeaveUnoptimized, ModelLoader
from ortnorm.session.prepared import PreparedModel
from ortnorm.session.settings import Settings, create_settings

_HEADER = struct.Struct("qq")
_SOCKET = 0


class _HostLoadError(OrtnormError):
    """The host's ONNX Runtime has refused a model."""


def _send_message(kind: int, data: bytes) -> None:
    with open(_SOCKET, "wb", closefd=False) as stream:
        stream.writelines([_HEADER.pack(kind, len(data)), data])


def _read_bytes(byte_count: int) -> bytes:
    data = sys.stdin.buffer.read(byte_count)
    if len(data) < byte_count:
        sys.exit()  # The host has ended.
    return data


def _receive_message() -> bytes:
    _, byte_count = _HEADER.unpack(_read_bytes(_HEADER.size))
    return _read_bytes(byte_count)


class _HostLoader(ModelLoader):
    def __init__(self, choices: Choices, version: str, flags: str, path: str, data_directory: str) -> None:
        model_bytes = _receive_message()
        super().__init__(path or model_bytes, Path(data_directory) if data_directory else None)
        self.choices = choices
        self.version = version
        self.flags = int(flags)

    def prepare_session(self) -> Settings:
        if self.flags & SessionFlag.SAVES_MODEL:
            raise LeaveUnoptimized(SAVES_MODEL_REASON)
        if self.flags & SessionFlag.SUPPLIES_WEIGHTS:
            raise OrtnormError("the options supply weights, which ortnorm cannot read from them")
        target = "onnx" if self.flags & SessionFlag.OTHER_PROVIDER else "ortnorm"
        inlines_weights = isinstance(self.source, bytes) or self.data_directory is not None
        return create_settings(f"preload {self.version}", self.choices, target, inlines_weights)

    def _load_candidate(self, candidate: Candidate, data: bytes) -> None:
        _send_message(candidate, data)
        if error := _receive_message().decode(errors="replace"):
            raise _HostLoadError(f"the program's ONNX Runtime {self.version} says: {error.splitlines()[0]}")

    def load_prepared_model(self, prepared: PreparedModel) -> None:
        if isinstance(prepared.model, Path):
            self._load_candidate(Candidate.PATH, os.fsencode(prepared.model.absolute()))
        elif prepared.model:
            self._load_candidate(Candidate.BYTES, prepared.model)

    def load_original_model(self) -> None:
        self._load_candidate(Candidate.ORIGINAL, b"")


def _print_warning(message: str) -> None:
    print(f"ortnorm: {message}", file=sys.stderr)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The host reports the interrupt.
    config = read_run_config() or RunConfig(validate_choices())
    loader = _HostLoader(config.choices, *sys.argv[1:])
    with suppress(_HostLoadError, BrokenPipeError):  # The host reports an error in the original.
        outcome = loader.load_model()
        config.report_session(loader.source, outcome)
        if outcome.is_failure:
            _print_warning(outcome.format_warning())
        if config.record_directory:
            _print_warning("--record covers only the sessions that Python creates")


if __name__ == "__main__":
    main()
