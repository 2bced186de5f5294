"""The PyInstaller hook, which PyInstaller finds through the entry point `pyinstaller40`."""

from pathlib import Path


def get_hook_directories() -> list[str]:
    return [str(Path(__file__).parent)]
