import pytest


def pytest_runtest_setup(item):
    for name in ("label_studio", "napari"):
        if item.get_closest_marker(name) and name not in item.config.option.markexpr:
            pytest.skip("run by .ci/integrations")
