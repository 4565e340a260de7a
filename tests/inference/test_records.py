"""Each layout of a chat gives the same messages, from each kind of file."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet

from nqk._inference.text import read_text

FUNCTION = {"name": "add", "description": "Adds", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 1}}
AS_OPENAI = CALL | {"arguments": '{"a": 1}'}
TOOLS = [{"type": "function", "function": FUNCTION}]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


SYSTEM, ASKED, RESULT, ANSWER = turns(
    ("system", "Be brief."), ("user", "Add\n\n1"), ("tool", "2"), ("assistant", "It is 2.")
)
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": CALL}],
}
WITH_TOOLS = [SYSTEM, ASKED, CALLING, RESULT, ANSWER], {"tools": TOOLS}
EARLIER = turns(("user", "Hi"), ("assistant", "Hello"))
LAYOUTS = {
    "openai": (
        {
            "text": "Another model's template",
            "tools": TOOLS,
            "messages": [
                SYSTEM | {"tool_calls": None},
                ASKED | {"tool_calls": []},
                CALLING | {"content": None, "tool_calls": [{"function": AS_OPENAI}]},
                RESULT,
                ANSWER,
            ],
        },
        WITH_TOOLS,
    ),
    "openai's functions": (
        {
            "functions": [FUNCTION],
            "messages": [
                SYSTEM,
                ASKED,
                {"role": "assistant", "function_call": AS_OPENAI},
                RESULT | {"role": "function"},
                ANSWER,
            ],
        },
        WITH_TOOLS,
    ),
    "sharegpt": (
        {
            "system": "Be brief.",
            "tools": json.dumps([FUNCTION]),
            "conversations": turns(
                ("Human", "Add\r\n\r\n1"),
                ("function_call", json.dumps(CALL)),
                ("observation", "2"),
                ("GPT", "It is 2."),
                keys=("from", "value"),
            ),
        },
        WITH_TOOLS,
    ),
    "alpaca": (
        {
            "system": "Be brief.",
            "history": [["Hi", "Hello"]],
            "instruction": "Add",
            "input": 1,
            "output": "It is 2.",
            "text": "### Instruction",
        },
        ([SYSTEM, *EARLIER, ASKED, ANSWER], {}),
    ),
    "an answer in a column": (
        {"system": "Be", "messages": [SYSTEM | {"content": "brief."}, ASKED], "output": "It is 2."},
        ([SYSTEM | {"content": "Be\n\nbrief."}, ASKED, ANSWER], {}),
    ),
    "a preference": ({"prompt": "Add\n\n1", "chosen": [ASKED, ANSWER]}, ([ASKED, ANSWER], {})),
    "reasoning in a column": (
        {"question": "Add\n\n1", "reasoning": "So.", "answer": "It is 2."},
        ([ASKED, ANSWER | {"reasoning_content": "So."}], {}),
    ),
    "parts": (
        {
            "chat_template_kwargs": {"enable_thinking": False},
            "messages": [
                ASKED | {"content": [{"type": "text", "text": "Add\n\n1"}, {"type": "image"}]}
            ],
        },
        ([ASKED], {"enable_thinking": False}),
    ),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_turn_and_field_is_kept(tmp_path, layout, suffix):
    (record, expected), path = LAYOUTS[layout], tmp_path / f"chats{suffix}"
    if suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    elif suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [
                cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()
            ]
            csv.writer(file).writerows([record, cells])
    else:
        path.write_text(json.dumps(record))
    (chat,) = read_text(path).passages
    assert (chat.messages, chat.variables) == expected
