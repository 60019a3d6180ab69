"""The CPU fast paths. The rest of the code reaches them only through `fast_paths.fast_paths`."""
