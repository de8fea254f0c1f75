from L0.run_promises.surface import PINNED, surface


def test_public_names_and_signatures_are_as_pinned():
    """A line may be added, by running surface.py. Removing or changing one breaks somebody's program."""
    pinned, current = set(PINNED.read_text().splitlines()), set(surface())
    assert not sorted(pinned - current), "promised, but gone or changed"
    assert not sorted(current - pinned), "public, but not pinned: run tests/L0/run_promises/surface.py"
