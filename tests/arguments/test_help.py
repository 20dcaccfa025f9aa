"""`--help` and the reference page."""

import re
import runpy

import pytest

from megatron.arguments.groups import FLAGS
from megatron.arguments.parser import build_parser
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "flags.md"


def test_help_lists_the_flags_that_can_be_used(parse, capsys):
    with pytest.raises(SystemExit) as caught:
        parse("--help", base="")
    assert caught.value.code == 0
    listed = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(flag.name for flag in FLAGS)
    assert all(flag.help for flag in FLAGS)


def test_the_page_is_current():
    render = runpy.run_path(str(ROOT / "scripts" / "write_flags_page.py"))["render"]
    assert PAGE.read_text(encoding="utf-8") == render(), "run scripts/write_flags_page.py"


def test_the_page_names_every_flag_of_the_parser_and_no_other():
    named = set(re.findall(r"`(--[\w-]+)", PAGE.read_text(encoding="utf-8")))
    assert named == set(build_parser()[0]._option_string_actions) - {"-h", "--help"}
