from tests.serving.conftest import start

__all__ = ["start"]
