from setuptools import find_packages, setup

setup(packages=find_packages(include=["apex", "apex.*"]), package_data={"apex": ["py.typed"]})
