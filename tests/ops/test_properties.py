"""Values and gradients of every op against the float64 reference, within the accuracy table."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import families
from tests.support.strategies import Builder

FAMILIES = pytest.mark.parametrize("family", families.ALL, ids=lambda family: family.__name__)


def _check(family, data, backend, shape=None):
    builder = Builder(data, backend, members=family in families.WITH_MEMBERS, shape=shape)
    families.check_drawn(family, builder, backend)


@FAMILIES
@given(data=st.data())
def test_drawn_cases(backend, family, data):
    _check(family, data, backend)


@FAMILIES
@settings(max_examples=max(3, settings().max_examples // 15))
@given(data=st.data(), classes=st.sampled_from([262_144, 50_257, 300_001]))
def test_very_wide_rows(backend, family, data, classes):
    _check(family, data, backend, shape=((1,), 2 if family in families.WITH_MEMBERS else 1, classes))


@pytest.mark.parametrize("family", families.WITH_MEMBERS, ids=lambda family: family.__name__)
@settings(max_examples=max(3, settings().max_examples // 15))
@given(data=st.data(), rows_and_classes=st.sampled_from([(5, 10), (2, 40), (17, 2)]))
def test_the_most_members(backend, family, data, rows_and_classes):
    rows, classes = rows_and_classes
    _check(family, data, backend, shape=((rows,), 1024, classes))
