"""Untrusted text is escaped before it is shown."""

from rollout.common.text import harmless


def test_control_characters_are_spelled_out_and_layout_is_kept():
    assert harmless("é\x1b[2J\r\u202e\ud800\n\t😀") == "é\\x1b[2J\\r\\u202e\\ud800\n\t😀"


def test_one_line_also_spells_out_newlines_and_invisible_characters():
    assert harmless("é \x1b\u202e\n\t\u200b😀", one_line=True) == "é \\x1b\\u202e\\n\\t\\u200b😀"
