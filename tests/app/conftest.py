import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium  # here, so that the other tests run without Playwright

    with chromium() as launched:
        yield launched
