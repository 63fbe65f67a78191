"""State that a forked child must not take for its own."""

from forebay.model import per_process
from forebay.model.per_process import PerProcess, this_process


def test_each_process_has_its_own_value_and_keeps_its_parents(monkeypatch):
    values, parent = PerProcess(), this_process()
    assert values.peek() is None
    assert values.get(list) is values.get(lambda: ["unused"]) is values.peek()
    values.get(list).append("parent's")
    monkeypatch.setattr(per_process, "_by_pid", {})  # all that a fork changes, with or without hooks
    assert not parent.is_current() and values.peek() is None
    assert (values.get(list), values.inherited()) == ([], [["parent's"]])


def test_a_child_with_the_pid_of_an_ended_ancestor_is_not_that_ancestor(program):
    program.run("""
        from forebay.model import per_process
        values = per_process.PerProcess()
        per_process.getpid = lambda: 100
        values.get(lambda: "grandparent's")
        per_process.getpid = lambda: 200
        values.get(lambda: "parent's")
        if os.fork() == 0:
            per_process.getpid = lambda: 100
            note("value", values.get(lambda: "own"))
            os._exit(0)
        os.wait()
    """)
    assert program.notes("value") == ["own"]
