import pytest

from outlast.launch.xid import parse_xid

GPU = "NVRM: Xid (PCI:0000:05:00): "
SWITCH = "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): "


@pytest.mark.parametrize(
    ("line", "code", "excludes"),
    [
        (GPU + "79, pid='<unknown>', GPU has fallen off the bus.", 79, True),
        ("NVRM: GPU 0000:05:00.0: GPU has fallen off the bus.", 79, True),
        ("NVRM: Xid (0000:05:00): 13, Graphics Exception", 13, False),
        (GPU + "145, RLW Nonfatal XC0 i0 Link 00", 145, False),
        (GPU + "145, RLW Fatal XC0 i0 Link 00", 145, True),
        (GPU + "154, GPU recovery action changed from 0x0 (None) to 0x1 (Reset)", 154, True),
        (GPU + "154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)", 154, False),
        (GPU + "151, Key rotation error", 151, True),
        (GPU + "45, Ch 00000008 caused by previous Xid 149", 45, False),
        (GPU + "999, new", 999, False),
        (SWITCH + "20034, Fatal, Link 30 LTSSM Fault Up", 20034, True),
        (SWITCH + "12028, Non-fatal, Link 32 egress non-posted PRIV error", 12028, False),
    ],
)
def test_parses_and_judges(line, code, excludes):
    xid = parse_xid(line)
    assert (xid.code, xid.meaning.excludes) == (code, excludes)
    assert xid.device.startswith("0000:05:00")


def test_other_lines_are_no_xid():
    assert parse_xid("NVRM: GPU at PCI:0000:05:00: GPU-0000") is None
