"""Libraries probe for what is absent here, and fall back to torch: see docs/compatibility.md."""
