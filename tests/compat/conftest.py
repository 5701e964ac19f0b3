import importlib

import pytest


@pytest.fixture
def te(stand_in):
    return importlib.import_module("transformer_engine").pytorch
