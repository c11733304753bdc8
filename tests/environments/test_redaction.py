"""Secrets are masked in a log, wherever that log has been cut."""

import hashlib

import pytest

from environments.controller.redaction import redact, redact_excerpt

LONG_SECRET = hashlib.sha512().hexdigest().upper()


@pytest.mark.parametrize("secret", ["ABCDEFGHIJ", "ÄÖÜÉÈÊËÀÁ", LONG_SECRET])
def test_no_cut_shows_four_characters_of_a_secret(secret):
    log = f"first {secret} second\nthird {secret} fourth\n".encode()
    excerpts = [log[cut:] for cut in range(len(log))] + [log[:cut] for cut in range(len(log))]

    for excerpt in excerpts:
        shown = redact_excerpt(excerpt.decode(errors="replace"), [secret])
        assert sum(character in secret for character in shown) < 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("nothing here\n", "nothing here\n"),
        ("\ufffd binary \ufffd", "\ufffd binary \ufffd"),
        ("hunter2hunter", "[secret]"),
        ("2hunter is it, hunter2", "[secret] is it, [secret]"),
        ("a hunter2\n", "a hunter2\n"),
        ("hunt is on", "hunt is on"),
        (LONG_SECRET[10:100], "[secret]"),
        ("a abc line one b", "a abc [secret] b"),
    ],
)
def test_an_excerpt_keeps_all_but_its_secrets(text, expected):
    assert redact_excerpt(text, ["hunter2hunter", LONG_SECRET, "abc", "line one\nline two"]) == expected


def test_whole_lines_keep_what_only_resembles_the_end_of_a_secret():
    assert redact("word is my-password", ["my-password"]) == "word is [secret]"


def test_secrets_that_begin_alike_do_not_uncover_the_next_one():
    secrets = [LONG_SECRET, LONG_SECRET[:70] + "-short", "p" * 30 + "assword" * 9]

    assert redact_excerpt(f"{secrets[1]}\n{secrets[2]}\n", secrets) == "[secret]\n[secret]\n"


def test_secrets_that_overlap_or_match_the_mask_are_masked_once():
    assert redact("abcdEFGHijkl, secret", ["abcdEFGH", "EFGHijkl", "secret"]) == "[secret], [secret]"
