import json

from tests.digests import by_reference
from tests.digests.cases import CASES
from tests.digests.record import PATH, digest

digests = {name: digest(case(by_reference)) for name, case in CASES.items()}
PATH.write_text(json.dumps(digests, indent=2) + "\n", encoding="utf-8")
