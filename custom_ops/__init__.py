"""The Python source of the native library. `build` compiles it; nothing here is imported at run time."""
