import pytest

from tests.service.evaluation.logs import choices, configure, train


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A store whose model has learned the first day, and knows that the ad "b" is the best."""
    folder = tmp_path_factory.mktemp("site")
    configure(folder)
    train(folder, choices(1500))
    return folder
