import pytest

# A failed assert in a shared check then shows its values, as one in a test file does.
pytest.register_assert_rewrite("tests.support")
