"""What the user's functions may do, as far as their bytecode tells."""

import dis
import functools
import math
import re
import sys
import types
from typing import NamedTuple

# Instructions are spelled as words: ``$name`` loads a variable, ``.name`` an attribute, and
# ``=name`` sets a variable.
_SIGNS = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_DEREF"), "$"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "."),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_DEREF"), "="),
}
_COPIES = {"COPY": "copy", "DUP_TOP": "copy", "DUP_TOP_TWO": "copy copy"}
_ASKS_FOR_A_TYPE = {"$type", ".__class__", "MATCH_CLASS", "MATCH_SEQUENCE"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# Not followed by an attribute, as in ``time.sleep``.
_CLOCK = re.compile(r"[$.](?:(?:time|perf_counter|monotonic)(?:_ns)? (?!\.)|now )")
_CHAIN = r"[$.]\w+ (?:\.\w+ )*"
# Ways to count or log, which take nothing from what they name.
_COUNTING = re.compile(
    rf"{_CHAIN}\.(?:append|add|extend|update|get_lock) "  # log.append(index)
    rf"|(?:{_CHAIN})?copy \.\w+ "  # self.calls += 1
    rf"|{_CHAIN}value copy copy "  # calls[index] += 1
    r"|\$(\w+) value \+= =\1 "  # calls += 1
)


class CodeFacts(NamedTuple):
    """What the bytecode of a function, and of those inside it, says. Its source may be lost.

    Attributes:
        text: What it does, wherever it stands in its file.
        names: Its globals and attributes, and its texts, which ``getattr`` may be given.
        read: Those, and the variables of its closure, if it does more with them than count.
        catches: Whether it has a ``try``.
        reads_a_clock: Whether it may ask for the time.
    """

    text: str
    global_names: frozenset[str]
    names: frozenset[str]
    read: frozenset[str]
    catches: bool
    reads_a_clock: bool


@functools.lru_cache(1024)
def read_code(code: types.CodeType) -> CodeFacts:
    inner = [read_code(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    constants = [one for one in code.co_consts if not isinstance(one, types.CodeType)]
    spelled = [sorted(map(repr, one)) if isinstance(one, frozenset) else one for one in constants]
    texts = frozenset(one for one in constants if isinstance(one, str))
    instructions = list(dis.get_instructions(code))
    global_names = frozenset(one.argval for one in instructions if one.opname == "LOAD_GLOBAL")
    words = "".join(f"{_word_for(one)} " for one in instructions if one.opname != "EXTENDED_ARG")
    read = re.findall(r"[$.](\w+) ", _COUNTING.sub("count ", words))
    return CodeFacts(
        repr((code.co_code, code.co_names, spelled, [one.text for one in inner])),
        global_names.union(*(one.global_names for one in inner)),
        texts.union(code.co_names, *(one.names for one in inner)),
        texts.union(read, *(one.read for one in inner)),
        bool(_try_blocks(code)) or any(one.catches for one in inner),
        bool(_CLOCK.search(words)) or any(one.reads_a_clock for one in inner),
    )


def is_in_a_try(frame: types.FrameType) -> bool:
    return any(frame.f_lasti in block for block in _try_blocks(frame.f_code))


def may_ask_for_a_type(frame: types.FrameType) -> bool:
    """Whether what is left to run of a frame has a ``type(x)``, ``x.__class__`` or ``case``."""
    return frame.f_lineno <= _last_line_that_asks_for_a_type(frame.f_code)


@functools.lru_cache(1024)
def _last_line_that_asks_for_a_type(code: types.CodeType) -> float:
    instructions = list(dis.get_instructions(code))
    asking = [one for one in instructions if _word_for(one) in _ASKS_FOR_A_TYPE]
    if asking and any(one.opcode in _JUMPS and one.argval < one.offset for one in instructions):
        return math.inf  # a loop may come back to it
    starts = [(start, line) for start, _, line in code.co_lines() if line]
    return max((line for start, line in starts if asking and start <= asking[-1].offset), default=0)


def _word_for(instruction: dis.Instruction) -> str:
    name = instruction.opname
    if name in _SIGNS:
        return _SIGNS[name] + instruction.argval
    if name.startswith(("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT")):
        return "value"
    is_increment = name == "INPLACE_ADD" or (name, instruction.argrepr) == ("BINARY_OP", "+=")
    return "+=" if is_increment else _COPIES.get(name, name)


@functools.lru_cache(1024)
def _try_blocks(code: types.CodeType) -> list[range]:
    """The offsets of the instructions that lie in a ``try``, or may lie in a ``suppress``."""
    if "suppress" in code.co_names:
        return [range(len(code.co_code))]
    instructions = list(dis.get_instructions(code))
    if sys.version_info < (3, 11):
        starts = [one for one in instructions if one.opname == "SETUP_FINALLY"]
        return [range(one.offset, one.argval) for one in starts]
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = {range(one.start, one.end): one.target for one in entries}
    of_a_try = {
        one.offset
        for one, following in zip(instructions, instructions[1:], strict=False)
        if one.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
    }

    def leads_to_a_try(handler: int) -> bool:
        outer = (target for block, target in handlers.items() if handler in block)
        return handler in of_a_try or any(map(leads_to_a_try, outer))

    return [block for block, handler in handlers.items() if leads_to_a_try(handler)]
