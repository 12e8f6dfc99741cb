"""Results in netCDF files. docs/storage.md describes the format."""
