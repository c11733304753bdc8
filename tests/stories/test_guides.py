import pytest

from tests.support import guides
from tests.support.needs import only_local
from tests.support.waiting import ROOT


@only_local
@pytest.mark.parametrize("guide", guides.GUIDES)
def test_a_guide_works_when_followed_word_for_word(stack, guide, tmp_path, package_index, request):
    if guide == "docs/guides/web-apps.md":
        request.getfixturevalue("egress")
        package_index.add("-r", ROOT / "examples/guestbook/requirements.txt")
    guides.run_guide(stack, ROOT, guide, tmp_path)
