"""Run the L0 suites through pytest: python tests/L0/run_test.py [--include amp_export ...] [--xml-dir D]"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SUITES = sorted(folder.name for folder in HERE.iterdir() if any(folder.glob("test_*.py")))


def main():
    parser = argparse.ArgumentParser(description="Run the L0 suites through pytest.")
    parser.add_argument("--include", nargs="+", choices=SUITES, default=SUITES, help="default: all")
    parser.add_argument("--xml-dir", type=Path, help="write a JUnit report for each suite into this folder")
    options, pytest_options = parser.parse_known_args()
    failed = []
    for suite in options.include:
        report = [f"--junitxml={options.xml_dir / suite}.xml"] if options.xml_dir else []
        if subprocess.call([sys.executable, "-m", "pytest", HERE / suite, *report, *pytest_options]) != 0:
            failed.append(suite)
    sys.exit(f"Failed suites: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
