"""Only `clip_grad`. Libraries probe for the rest and fall back to torch: see docs/compatibility.md."""
