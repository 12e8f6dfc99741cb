"""Tracing, analysis and guarded rewrites of jaxprs."""
