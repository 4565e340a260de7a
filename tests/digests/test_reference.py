import numpy as np

from tests import reference
from tests.digests import by_reference
from tests.digests.cases import CASES
from tests.digests.record import digest, recorded


def test_the_recorded_bytes_are_the_references():
    assert {name: digest(case(by_reference)) for name, case in CASES.items()} == recorded()


def test_a_digest_sees_one_bit_in_any_part_of_a_result():
    result = reference.gptq(np.eye(4), np.diag([1.0, 4, 2, 3]), "uint4", block=2, act_order=True)
    seen = {digest([result]), digest([reference.Gptq(result.tensor, 1.0, result.damp, 0)])}
    for name in ("codes", "scale", "zero_point", "group_index"):
        getattr(result.tensor, name).reshape(-1).view(np.uint8)[0] ^= 1
        seen.add(digest([result]))
    assert len(seen) == 6
