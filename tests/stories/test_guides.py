import pytest

from tests.support import guides
from tests.support.needs import only_local
from tests.support.waiting import ROOT


@only_local
@pytest.mark.parametrize("guide", guides.GUIDES)
def test_it_works_word_for_word(stack, guide, tmp_path):
    guides.follow(stack, ROOT, guide, tmp_path)
