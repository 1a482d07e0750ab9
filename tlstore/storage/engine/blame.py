"""Telling whose fault an exception inside a transaction may be: the caller's, the code's or the file's."""

import opcode
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# What sound code raises when it meets a value that tlstore never wrote.
_SYMPTOMS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, MemoryError, RecursionError)
_RAISE = opcode.opmap["RAISE_VARARGS"]


def call_user(function: Callable[[], T]) -> T:
    """Call a user's function. This frame in a traceback marks the exception as theirs."""
    return function()


def is_users(error: BaseException) -> bool:
    step = error.__traceback__
    while step is not None and step.tb_frame.f_code is not call_user.__code__:
        step = step.tb_next
    return step is not None


def may_be_damage(error: BaseException) -> bool:
    """A `raise` statement, such as an adapter's refusal, was meant. Only an accident can be a symptom of damage."""
    if not isinstance(error, (*_SYMPTOMS, AssertionError)) or is_users(error) or (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    return isinstance(error, AssertionError) or last.tb_frame.f_code.co_code[last.tb_lasti] != _RAISE
