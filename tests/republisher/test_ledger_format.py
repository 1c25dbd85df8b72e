"""Ledgers outlive releases, so their key and format are pinned here."""

from io import BytesIO

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from republisher_job.contract.decision import LedgerKeys, decide, ledger_keys
from republisher_job.contract.message import PubSubMessage
from republisher_job.errors import CannotRunError
from republisher_job.run import ledger as records
from republisher_job.run.ledger import FolderStore
from republisher_job.settings import JobSettings

FIRST, SECOND = b"4d55e734 aa:0:5 bb:3e8:1\n", b"18706a80 aa:1:1\n"
FILE = b"republisher-ledger 1\n" + FIRST + SECOND
SENT = [(b"aa", 0b101), (b"bb", 1 << 1000), (b"aa", 0b10)]


def key(request):
    job = JobSettings(project="p", topic_name="out")
    return ledger_keys(decide(PubSubMessage(b'{"originalRequest":%s}' % request.encode()), job), job).request


def parse(content):
    return [entry for _, entries in records.parse("f", BytesIO(content)) for entry in entries]


def test_the_key_is_a_hash_of_the_topic_and_the_request():
    # printf 'projects/p/topics/out\n{"a":1.5,"data":[{"contactId":1,"n":"é"}]}' | sha256sum
    expected = b"6277cacc240db4591858ac7bae0f5def"
    assert key('{"a":1.5,"data":[{"contactId":1,"n":"é"}]}') == expected
    assert key('{"data": [ {"n":"\\u00e9", "contactId":1} ], "a":1.50}') == expected


def test_requests_that_differ_in_any_digit_have_different_keys():
    numbers = (
        "1",
        "10.0",
        "100",
        "1e10",
        "1e-1000",
        "1e99999999999999999999",
        "0.1",
        "0.10000000000000000001",
        '"1"',
        "9" * 5000,
    )
    assert len({key(f'{{"a":{number},"data":[{{"contactId":1}}]}}') for number in numbers}) == len(numbers)


@pytest.mark.parametrize("spellings", [("0.00000012", "1.2e-7"), ("1000000000000000", "1e+15", "1.0E15")])
def test_one_number_has_one_key_however_it_is_spelt(spellings):
    assert len({key(f'{{"a":{number},"data":[{{"contactId":1}}]}}') for number in spellings}) == 1


def test_lines_are_written_and_read_in_both_versions():
    assert (records.to_line(SENT[:2]), records.to_line(SENT[2:])) == (FIRST, SECOND)
    assert parse(FILE) == parse(FILE.replace(b"ledger 1", b"ledger 2")) == SENT


def test_a_write_that_was_cut_short_loses_only_itself():
    for length in range(len(FILE)):
        complete = SENT[:2] if length >= len(FILE) - len(SECOND) else []
        zeros = b"\0" * min(9, abs(21 - length))  # the header's 21 bytes are a write of their own
        assert parse(FILE[:length]) == parse(FILE[:length] + zeros) == complete


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (FILE.replace(b":5", b":7"), "is damaged at line 2"),
        (FILE[:-1] + b"?", "is damaged at line 3"),
        (FILE[:30] + bytes(20) + FILE[50:-1], "is damaged at line 2"),
        (bytes(len(FILE)), "has been overwritten with zeros"),
        (FILE[:5] + bytes(60), "has been overwritten with zeros"),
    ],
)
def test_damage_that_no_cut_short_write_explains_is_refused(content, problem):
    with pytest.raises(CannotRunError, match=f"The ledger's f {problem}, so nothing is sent"):
        parse(content)


def test_a_messages_key_is_a_hash_of_its_requests_key_and_its_id():
    # printf 'bb42' | sha256sum
    assert LedgerKeys.of(b"aa", b"bb", "42").message == b"9c6131753f4f0f327e48818ade5197da"


def test_a_count_says_how_many_lines_a_file_has_unless_it_is_spoilt(tmp_path):
    (tmp_path / "counts").mkdir()
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/old").touch()
    old, new = b"republisher-count 1 12\n", b"republisher-count 2 7\n"
    for name, text in {"old": old, "pruned": old, "lost": new, "empty": b"", "zeros": bytes(23)}.items():
        (tmp_path / "counts" / name).write_bytes(text)
    assert FolderStore(str(tmp_path)).contents() == (["old"], {"old": 12, "lost": 7})


@settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.sets(st.integers(0, 300), min_size=1).map(sorted))
def test_positions_survive_as_bits(positions):
    assert records.bits_of(positions) == sum(2**position for position in positions)
    assert records.positions_of(records.bits_of(positions)) == positions
